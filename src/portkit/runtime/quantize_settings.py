"""Defines the settings for llama-quantize and for portkit's planner, and explains their failures."""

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
    """The settings of one run of llama-quantize."""

    mix: str
    imatrix: Path | None = None
    flags: tuple[str, ...] = ()
    types: Mapping[str, str] = field(default_factory=dict)  # by tensor. The flags take precedence.

    def arguments(self, folder: Path) -> list[str]:
        """Return the arguments for a run in `folder`, and put the files that they name there."""
        args = [*self.flags, *(["--imatrix", link(folder / IMATRIX_NAME, self.imatrix).name] if self.imatrix else [])]
        if self.types:  # one pattern for each type, since each is tried on every tensor
            kinds = sorted(set(self.types.values()))
            names = ("|".join(re.escape(name) for name, own in self.types.items() if own == kind) for kind in kinds)
            (folder / "types").write_text(
                "".join(f"^(?:{each})$={kind}\n" for each, kind in zip(names, kinds, strict=True))
            )
        return args + ["--tensor-type-file", "types"] * bool(self.types)


def quantize_failure(log: str) -> ConversionError:
    cause = load_failure(log).removeprefix("failed to quantize: ")
    advice = (
        "Check that the imatrix is this model's"
        if "matrix" in cause
        else "Check the free disk space, or try another type"
    )
    if "Too many open files" in log:
        advice = "It holds every shard open, so write fewer, or raise `ulimit -n`"
    return ConversionError(f"llama-quantize failed: {cause}. {advice}.", log)
