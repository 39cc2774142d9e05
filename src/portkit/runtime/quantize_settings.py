"""Defines what llama-quantize, and the planner that stands in for it, are told."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from portkit.errors import ConversionError
from portkit.runtime.logs import load_failure
from portkit.system.files import link

IMATRIX_NAME = "imatrix"  # it goes into the metadata


@dataclass(frozen=True)
class QuantizeSettings:
    """What llama-quantize is told."""

    mix: str
    imatrix: Path | None = None
    flags: tuple[str, ...] = ()
    types: Mapping[str, str] = field(default_factory=dict)  # by tensor. They yield to the flags.

    def arguments(self, folder: Path) -> list[str]:
        """For a run in that folder, which gets the files that they name."""
        words = [*self.flags, *(["--imatrix", link(folder / IMATRIX_NAME, self.imatrix).name] if self.imatrix else [])]
        if self.types:  # one pattern for each type, since each is tried on every tensor
            kinds = sorted(set(self.types.values()))
            names = ("|".join(re.escape(name) for name, own in self.types.items() if own == kind) for kind in kinds)
            (folder / "types").write_text(
                "".join(f"^(?:{each})$={kind}\n" for each, kind in zip(names, kinds, strict=True))
            )
        return words + ["--tensor-type-file", "types"] * bool(self.types)


def quantize_failure(log: str) -> ConversionError:
    cause = load_failure(log).removeprefix("failed to quantize: ")
    cure = (
        "Check that the imatrix is this model's"
        if "matrix" in cause
        else "Check the free disk space, or try another type"
    )
    if "Too many open files" in log:
        cure = "It holds every shard open, so write fewer, or raise `ulimit -n`"
    return ConversionError(f"llama-quantize failed: {cause}. {cure}.", log)
