"""One output on its way through the pipeline, and what is left of it once it is published."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from portkit.checks import Check
from portkit.conversion.manifest import Manifest, Quantizer
from portkit.gguf_file.scan import Scan
from portkit.quantization.plan import FitPlan
from portkit.system.files import link
from portkit.wrappers.job import PART


@dataclass(frozen=True)
class Shard:
    path: Path  # under its unfinished name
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
    """Each stage returns it with more filled in."""

    outtype: str
    destination: Path
    folder: Path  # the workspace beside the destination, which holds the shards until they are published
    template: str | None = None  # from which upstream makes the name, in place of the destination's
    named_by_user: bool = False  # with --outfile
    has_projector: bool = False  # whether the model's tower is to be written with it
    runs_with: Path | None = None  # for a projector that is written alone: a finished model to prove it with
    fingerprint: str | None = None  # set in a release, where it goes into the manifest
    shards: tuple[Shard, ...] = ()  # none after a dry run
    tensors: tuple[str, ...] = ()
    patches: tuple[str, ...] = ()
    printed: tuple[str, ...] = ()
    opened: tuple[str, ...] = ()  # the source's files that the converter opened
    quantizer: Quantizer | None = None
    imatrix_sha256: str | None = None
    plan: FitPlan | None = None
    checks: dict[str, Check] = field(default_factory=dict)
    manifest: Manifest | None = None
    projector: "Artifact | None" = None  # in the same workspace
