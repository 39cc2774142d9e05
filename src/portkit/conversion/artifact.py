"""Defines Artifact, which describes one output file as it moves through the pipeline, and its shards."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portkit.checks import Check
from portkit.conversion.manifest import Manifest, Quantizer
from portkit.gguf_file.scan import Scan
from portkit.quantization.plan import FitPlan, Rounding
from portkit.system.files import link
from portkit.wrappers.job import PART


@dataclass(frozen=True)
class Shard:
    path: Path  # still has the temporary suffix PART
    scan: Scan

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(PART)


def link_shards(shards: Iterable[Shard], folder: Path) -> Path:
    """Link unfinished files into `folder` under their final names, which llama.cpp needs. Return the first."""
    first, *_ = [link(folder / shard.name, shard.path) for shard in shards]
    return first


@dataclass(frozen=True)
class Artifact:
    """One output, from its plan to its manifest. Each stage returns a copy with more fields filled in."""

    outtype: str
    destination: Path
    folder: Path  # a workspace beside the destination, which holds the shards until they are moved into place
    template: str | None = None  # if set, the converter fills this in to name the file, overriding `destination`
    named_by_user: bool = False  # whether --outfile gave the name
    has_projector: bool = False  # whether the model's vision or audio tower is written too
    runs_with: Path | None = None  # for a projector that is written alone: an existing model to verify it with
    fingerprint: str | None = None  # set in a release, where it goes into the manifest
    shards: tuple[Shard, ...] = ()  # none after a dry run
    tensors: tuple[str, ...] = ()
    patches: tuple[str, ...] = ()
    printed: tuple[str, ...] = ()
    opened: tuple[str, ...] = ()  # the source's files that the converter opened
    consumed: Any = None  # the result of the consumer that read the tensors as they were written
    quantizer: Quantizer | None = None
    imatrix_sha256: str | None = None
    plan: FitPlan | None = None
    size_limit: int | None = None  # in bytes, from --fit
    memory: int | None = None  # the bytes to run it, from --fit-memory
    rounding: Rounding | None = None
    stored_blocks: Path | None = None  # a folder with the blocks that GPTQ has rounded
    checks: dict[str, Check] = field(default_factory=dict)
    verdict: str | None = None
    quality: dict[str, float] = field(default_factory=dict)
    manifest: Manifest | None = None
    projector: "Artifact | None" = None  # in the same workspace
