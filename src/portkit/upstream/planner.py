"""Asks llama.cpp's own quantizer, through probe/planner, which type each tensor gets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from portkit.errors import ConversionError
from portkit.system.files import link
from portkit.system.processes import stream
from portkit.upstream.build import PLANNER
from portkit.upstream.runtime import load_failure

IMATRIX = "imatrix"  # its name goes into the metadata


def failure(log: str) -> ConversionError:
    cause = load_failure(log).removeprefix("failed to quantize: ")
    cure = (
        "Check that the imatrix is this model's"
        if "matrix" in cause
        else "Check the free disk space, or try another type"
    )
    if "Too many open files" in log:
        cure = "It holds every shard open, so write fewer, or raise `ulimit -n`"
    return ConversionError(f"llama-quantize failed: {cause}. {cure}.", log)


@dataclass(frozen=True)
class Recipe:
    """What llama-quantize is told."""

    mix: str
    imatrix: Path | None = None
    flags: tuple[str, ...] = ()
    types: Mapping[str, str] = field(default_factory=dict)  # by tensor. They yield to the flags.

    def arguments(self, folder: Path) -> list[str]:
        """For a run in that folder, which gets the files that they name."""
        words = [*self.flags, *(["--imatrix", link(folder / IMATRIX, self.imatrix).name] if self.imatrix else [])]
        if self.types:  # one pattern for each type, since each is tried on every tensor
            kinds = sorted(set(self.types.values()))
            names = ("|".join(re.escape(name) for name, own in self.types.items() if own == kind) for kind in kinds)
            (folder / "types").write_text(
                "".join(f"^(?:{each})$={kind}\n" for each, kind in zip(names, kinds, strict=True))
            )
        return words + ["--tensor-type-file", "types"] * bool(self.types)


def plan(programs: Path, lossless: list[bytes], recipe: Recipe, folder: Path) -> list[bytes]:
    """From each lossless shard's header to the quantized one's. `folder` also gets each tensor's importances."""
    (folder / "lossless").mkdir()
    for number, header in enumerate(lossless):
        (folder / "lossless" / str(number)).write_bytes(header + bytes(-len(header) % 32))
    command: list[str | Path] = [programs / PLANNER, *recipe.arguments(folder), "lossless", ".", recipe.mix.upper()]
    code, log = stream(command, lambda _: None, cwd=folder)
    if code:
        raise failure(log)
    return [(folder / str(number)).read_bytes() for number in range(len(lossless))]
