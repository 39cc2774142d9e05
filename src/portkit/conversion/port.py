"""Finds and reads ports. A port is a folder with port.toml, convert_wrapper.py and RECIPE.md."""

import difflib
import importlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from portkit.checkpoint.source import open_source
from portkit.checkpoint.weights import WEIGHT_SUFFIXES
from portkit.errors import InputError
from portkit.options import Options
from portkit.stored import Commit, Record, Sha256, Stored

# Files left out of a port's fingerprint. port.toml is one, because its settings are fingerprinted as options.
NOT_READ_BY_PATCHES = re.compile(
    r"port\.\w+|(oracle|release)\.json|quality\.svg|Modelfile|LICENSE.*|\..*|__pycache__"
    r"|.*\.(md|log|gguf|imatrix|manifest\.json|safetensors|bin)"
)
CONFIGS = ("config.json", "params.json")


class PortSource(Record):
    repo: str
    revision: Commit
    subfolder: str | None = None
    license: str = ""


class Published(Record):
    """A perplexity that someone else measured, with `llama-perplexity -c 128 -b 128 -ub 128 --chunks 4`."""

    perplexity: Annotated[float, Field(gt=0)]
    tolerance: Annotated[float, Field(ge=0, lt=1)]  # a fraction
    corpus_sha256: Sha256
    by: str = "the port's author"


class Hosted(Record):
    repo: str
    revision: Commit
    file: str
    sha256: Sha256
    built_by: Literal["portkit", "others"]
    shards: list[Sha256] = []  # the hashes of the shards after the first


class PortSettings(Stored):
    kind: Literal["model", "adapter"] = "model"
    family: str  # the checkpoint's model_type, or a prefix of it
    outtype: str = "q8_0"  # or a size, as for --fit
    calibration: str | None = None  # a file in the port's folder
    calibration_tokens: int | None = None
    rounding: Literal["plain", "gptq"] | None = None
    tensor_types: list[str] = Field(default_factory=list)
    token_embedding_type: str | None = None
    output_tensor_type: str | None = None
    model_name: str | None = None
    architecture: str | None = None  # the class of the converter's that stands in for the model's own
    pre_tokenizer: str | None = None
    source: PortSource | None = None
    published: Published | None = None
    hosted: list[Hosted] = Field(default_factory=list)


@dataclass(frozen=True)
class Port:
    folder: Path
    settings: PortSettings

    @classmethod
    def read(cls, folder: Path) -> "Port":
        return cls(folder.resolve(), PortSettings.read(folder / "port.toml"))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def wrapper(self) -> Path:
        return self.folder / "convert_wrapper.py"

    @property
    def recipe(self) -> Path:
        return self.folder / "RECIPE.md"

    @property
    def lock_path(self) -> Path:
        return self.folder / "port.lock"

    @property
    def imatrix_path(self) -> Path:
        return self.folder / "port.imatrix"

    def guided(self, options: Options) -> Options:
        """Return the options with port.toml's calibration, rounding and tensor types as defaults."""
        settings, text = self.settings, self.settings.calibration
        rounding = options.rounding or settings.rounding
        runs_text = not options.imatrix or rounding == "gptq"
        return replace(
            options,
            calibration=options.calibration or (self.folder / text if text and runs_text else None),
            calibration_tokens=options.calibration_tokens or (settings.calibration_tokens if runs_text else None),
            rounding=rounding,
            tensor_types=(*options.tensor_types, *settings.tensor_types),
            token_embedding_type=options.token_embedding_type or settings.token_embedding_type,
            output_tensor_type=options.output_tensor_type or settings.output_tensor_type,
        )

    @property
    def oracle_path(self) -> Path:
        return self.folder / "oracle.json"


def wrapper_files(wrapper: Path | None) -> list[Path]:
    """Return a wrapper, and the files in its port's folder that its patches may import or read, for a fingerprint."""
    if not wrapper or not (wrapper.parent / "port.toml").exists():
        return [wrapper] if wrapper and wrapper.exists() else []
    files = (path for path in wrapper.parent.rglob("*") if path.is_file())
    return sorted(
        path for path in files if not any(map(NOT_READ_BY_PATCHES.fullmatch, path.relative_to(wrapper.parent).parts))
    )


def builtin_ports() -> dict[str, Path]:
    root = Path(importlib.import_module("portkit.ported_models").__path__[0])
    return {file.parent.name: file.parent for file in sorted(root.glob("*/port.toml"))}


def _model_files(folder: Path) -> list[str]:
    """Return the folder's config and weight files. Any of them makes the folder a checkpoint."""
    names = open_source(folder).names
    return [name for name in names if name in CONFIGS or name.endswith(WEIGHT_SUFFIXES)]


def find_port(target: str | os.PathLike[str], named: bool = False) -> Port | None:
    """Return the port that `target` names, or None if it isn't one.

    A folder with model files is never a port: a port's wrapper gets run, so a checkpoint must not become a port by
    shipping one. If the user has explicitly `named` it as a port, it may keep its weights in a subfolder.
    """
    if isinstance(target, str) and target in builtin_ports():
        return Port.read(builtin_ports()[target])
    folder = Path(target).expanduser()
    if not (folder / "port.toml").exists() or any(not named or "/" not in name for name in _model_files(folder)):
        return None
    return Port.read(folder)


def open_port(target: str | os.PathLike[str]) -> Port:
    if port := find_port(target, named=True):
        return port
    if ((folder := Path(target).expanduser()) / "port.toml").exists():
        raise InputError(
            f"{target} holds {min(_model_files(folder), key=len)}, so it is a checkpoint, and its Python doesn't run. "
            "If the port is yours, move the model out of it, and give that with --source."
        )
    near = difflib.get_close_matches(str(target), builtin_ports(), 1)
    hint = f"Did you mean {near[0]}?" if near else "`portkit list` shows the ports, and `portkit new` starts one."
    raise InputError(f"{target} is neither a port's name nor a folder with a port.toml. {hint}")
