"""What a release will make, where, and about how much disk that takes. It reads only headers."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint import kind
from portkit.checkpoint.hub import HubFile
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.quantization import decoded_shapes, lossless_type
from portkit.checkpoint.weights import choose_weights
from portkit.conversion.held import with_port
from portkit.conversion.manifest import MATRIX_SUFFIX, SUFFIX
from portkit.conversion.outtypes import by_converter, check_guidance, check_type, is_size, needs_matrix
from portkit.conversion.request import Request
from portkit.errors import ConversionError, InputError
from portkit.events import Reporter
from portkit.findings import Findings
from portkit.fitting.budget import Size
from portkit.gguf_file.types import tensor_type
from portkit.intake.options import Options
from portkit.intake.targets import Target, read_target
from portkit.releases.record import RECORD, Release
from portkit.system.text import parse_object, read_text
from portkit.system.workspace import workspace

DEFAULT_TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m")
LARGEST_FILE = "48GB"  # huggingface_hub downloads no more than 50 GB over plain HTTP
PROJECTOR, MATRIX = "mmproj", "imatrix"  # they stand where a type does


@dataclass(frozen=True)
class Step:
    type: str
    file: str
    size: int  # an estimate
    exists: bool  # it is kept, unless it proves stale


@dataclass(frozen=True)
class Plan:
    target: Target
    options: Options
    folder: Path
    name: str
    types: tuple[str, ...]
    earlier: Release | None  # what the folder held
    steps: tuple[Step, ...] = ()
    parameters: int = 0
    lossless: int = 0  # bytes

    def path(self, outtype: str) -> Path:
        """Of the whole file, whatever its shards are called."""
        own = {PROJECTOR: f"mmproj-{self.name}-F16.gguf", MATRIX: self.name + MATRIX_SUFFIX}
        return self.folder / own.get(outtype, f"{self.name}-{label(outtype)}.gguf")

    def manifest(self, outtype: str) -> Path:
        return self.folder / (self.path(outtype).name + SUFFIX)

    def makes(self, outtype: str) -> bool:
        return any(step.type == outtype for step in self.steps)

    def is_guided(self, outtype: str) -> bool:
        """A matrix that only some type needs changes no other, so each has the bytes that `convert` gives it."""
        given = self.options.calibration or self.options.imatrix
        return needs_matrix(outtype) or bool(given and not by_converter(outtype, self.options_for(outtype)))

    def options_for(self, outtype: str) -> Options:
        """A port's own type gets its tensors' types. The matrix is the release's, whatever a lock holds."""
        options = with_port(Request(self.target, replace(self.options, outtype=outtype)))
        return replace(options, imatrix=None, plan=None, calibration=self.options.calibration)

    @property
    def disk(self) -> int:
        """With the lossless copy that measuring takes, and room to make a stale file again."""
        missing = [step for step in self.steps if not step.exists]
        again = max((step.size for step in self.steps if step.exists), default=0)
        measures = any(is_size(step.type) or (step.type == MATRIX and not self.options.imatrix) for step in missing)
        return sum(step.size for step in missing) + self.lossless * measures + again


def label(outtype: str) -> str:
    return outtype if outtype in (PROJECTOR, MATRIX) else outtype.upper().replace("BPW", "bpw")


def chosen_types(types: str | Iterable[str] | None, reporter: Reporter) -> tuple[str, ...]:
    words = types.split(",") if isinstance(types, str) else DEFAULT_TYPES if types is None else types
    names = (str(word).replace(" ", "").lower() for word in words)
    found = tuple(dict.fromkeys(f"{name}b" if name.isdecimal() else name for name in names if name))
    if not found or "auto" in found:
        raise InputError(f"--types has to name each type or size, such as {','.join(DEFAULT_TYPES[:2])},4.5GB.")
    for each in found:
        check_type(each, reporter, "--types")
    return found


def plans(targets: Sequence[Target], options: Options, types: tuple[str, ...], outdir: Path) -> list[Plan]:
    names = [re.sub(r"[^\w.-]+", "-", target.file_stem).strip("-.") or "model" for target in targets]
    if twice := [name for name in names if [each.lower() for each in names].count(name.lower()) > 1]:
        raise InputError(f"Two targets are named {twice[0]}, and would share a folder. Release them one at a time.")
    found = []
    for target, name in zip(targets, names, strict=True):
        folder = outdir / name if targets[1:] else outdir
        if any((folder / each).exists() for each in ("config.json", "params.json", "port.toml")):
            raise InputError(
                f"{folder} holds a checkpoint or a port, with a README of its own. Choose another --outdir."
            )
        text = target.port.guided(options).calibration if target.port else options.calibration
        plan = Plan(target, replace(options, calibration=text), folder, name, types, _earlier(folder / RECORD))
        if (
            plan.earlier
            and plan.earlier.imatrix
            and "--imatrix" in plan.earlier.command
            and not (text or options.imatrix)
        ):
            takes_none = all(by_converter(each, options) for each in types)  # so the earlier files may keep theirs
            if takes_none and plan.path(MATRIX).exists():
                plan = replace(plan, options=replace(plan.options, imatrix=plan.path(MATRIX)))
        found.append(_estimated(plan))
    return found


def _earlier(path: Path) -> Release | None:
    """A damaged one is written again."""
    try:
        return Release.read(path)
    except InputError as error:
        with suppress(InputError):
            if (found := parse_object(read_text(path), "")).get("format") != 1 or "upstream_commit" not in found:
                raise ConversionError(
                    f"{path} would be replaced, and is no release that this portkit wrote. Move it away."
                ) from error
        return None


def _estimated(plan: Plan) -> Plan:
    options, findings = plan.options, Findings(plan.options.skip_checks)
    check_guidance((*plan.types, "q4_k_m"), options)  # a matrix may be for an earlier run's types
    with workspace() as scratch:
        checkpoint = read_target(plan.target, plan.target.with_defaults(options), findings, hollow=scratch)
    findings.raise_problems()
    shapes = {name: shape for name, shape in decoded_shapes(checkpoint).items() if shape}
    if checkpoint.hollow and not shapes:  # pickled weights have no header. They are taken to have 16 bits.
        stated = (
            HubFile.at(*checkpoint.source.on_hub(name)).stated()[0] for name in choose_weights(checkpoint.source)[0]
        )
        shapes = {"all": (sum(stated) // 512, 256)}
    tower = sum(math.prod(shape) for name, shape in shapes.items() if OTHER_TOWERS.search(name))
    own = [shape for name, shape in shapes.items() if not OTHER_TOWERS.search(name)]
    parameters = sum(map(math.prod, own))

    def estimate(outtype: str) -> int:
        if is_size(outtype):
            return Size.parse(outtype).in_bytes(parameters)
        whole, other = _bits(outtype)
        return int(sum(math.prod(shape) * (other if shape[-1] % 256 else whole) for shape in own) / 8)

    sizes = {MATRIX: 4 * sum(shape[-1] for shape in own)} if any(map(plan.is_guided, plan.types)) else {}
    sizes |= {outtype: estimate(outtype) for outtype in plan.types}
    sizes |= {PROJECTOR: 2 * tower} if options.mmproj and kind.towers(checkpoint) else {}
    steps = (Step(each, plan.path(each).name, size, plan.manifest(each).exists()) for each, size in sizes.items())
    return replace(
        plan, steps=tuple(steps), parameters=parameters + tower, lossless=estimate(lossless_type(checkpoint))
    )


def _bits(outtype: str) -> tuple[float, float]:
    """For a weight in a row of whole K-quant blocks, and in another. A mix keeps some tensors wider than its name."""
    if outtype in ("f32", "f16", "bf16", "q8_0"):
        stored = tensor_type(outtype.upper())
        return (bits := 8 * stored.block_bytes / stored.block), bits
    digit = int(re.findall(r"\d", outtype)[0])
    return digit + (0.5 if outtype.startswith(("iq", "q6")) else 0.9), min(8.5, max(4.5, 1.6 * digit))
