"""One output on its way through the pipeline, and what is left of it once it is published."""

from dataclasses import dataclass, field
from pathlib import Path

from portkit.conversion.manifest import Manifest, Quantizer
from portkit.conversion.usage import Usage
from portkit.findings import Verdict
from portkit.fitting.plan import Plan
from portkit.gguf_file.scan import Scan
from portkit.verification.report import Report
from portkit.wrappers.job import PART


@dataclass(frozen=True)
class Shard:
    path: Path  # under its unfinished name
    scan: Scan

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(PART)


@dataclass(frozen=True)
class Artifact:
    """Each stage returns it with more filled in."""

    outtype: str
    destination: Path
    folder: Path  # the workspace beside the destination, which holds the shards until they are published
    template: str | None = None  # from which upstream makes the name, in place of the destination's
    named_by_user: bool = False  # with --outfile
    shards: tuple[Shard, ...] = ()  # none after a dry run
    tensors: tuple[str, ...] = ()
    patches: tuple[str, ...] = ()
    printed: tuple[str, ...] = ()
    opened: tuple[str, ...] = ()  # the source's files that the converter opened
    quantizer: Quantizer | None = None
    imatrix_sha256: str | None = None
    plan: Plan | None = None
    checks: dict[str, Verdict] = field(default_factory=dict)
    report: Report | None = None
    manifest: Manifest | None = None
    projector: "Artifact | None" = None  # in the same workspace


@dataclass(frozen=True)
class Conversion:
    """What was written. After upstream's --dry-run, nothing: `printed` then holds its plan."""

    files: tuple[Path, ...]
    manifest: Manifest | None
    manifest_path: Path | None
    patches: tuple[str, ...]
    warnings: tuple[str, ...]
    report: Report | None = None
    printed: tuple[str, ...] = ()
    projector: "Conversion | None" = None
    usage: Usage | None = None
    imatrix: Path | None = None  # the importance matrix, if this conversion measured one

    @property
    def path(self) -> Path:
        """The file to load: the first, if the output is split."""
        return self.files[0]

    @property
    def size(self) -> int:
        return sum(output.size for output in self.manifest.outputs) if self.manifest else 0

    @property
    def sha256(self) -> str | None:
        return self.manifest.outputs[0].sha256 if self.manifest else None
