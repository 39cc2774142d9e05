"""Defines OUTFILE.manifest.json, which records a file's inputs. It has no paths or times, so it is reproducible."""

from pathlib import Path
from typing import ClassVar

from portkit.quantization.plan import FitPlan, Rounding
from portkit.stored import Checks, Commit, Record, Sha256, Stored
from portkit.system.machine import file_sha256

SUFFIX, IMATRIX_SUFFIX = ".manifest.json", ".imatrix"

PROVEN, PROVEN_ON_MINIATURE, UNPROVEN = "proven", "proven on a miniature", "unproven"
PROVEN_AGAINST_INPUT = "proven against its input"  # for a file that was made from another GGUF
QUALITIES = ("mean_kl", "top1_agreement", "cosine", "worst_difference")


class Origin(Record):
    repo: str | None = None
    revision: Commit | None = None
    subfolder: str | None = None
    files: dict[str, Sha256]

    def is_same_as(self, earlier: "Origin") -> bool:
        """Return whether an earlier output came from this source. Its manifest may list files that we don't."""
        ids = [(each.repo, each.revision, each.subfolder) for each in (self, earlier) if each.repo]
        files = {name: digest for name, digest in self.files.items() if name != "README.md"}
        return len(set(ids)) < 2 and files.items() <= earlier.files.items()


class OutputFile(Record):
    file: str
    size: int
    sha256: Sha256

    @classmethod
    def of(cls, path: Path, name: str) -> "OutputFile":
        return cls(file=name, size=path.stat().st_size, sha256=file_sha256(path))


class Quantizer(Record):
    """The llama-quantize that made a file: portkit's own build of a commit, or the user's binary."""

    commit: Commit | None = None
    version: str | None = None
    sha256: Sha256 | None = None
    kept_levels: bool = False  # blocks of a 4-bit source were copied, where llama-quantize would round them again

    @property
    def label(self) -> str:
        return f"portkit's build of {self.commit[:9]}" if self.commit else f"{self.version}, sha256 {self.sha256}"


class Manifest(Stored):
    FORMAT: ClassVar[int] = 3

    format: int = FORMAT
    source: Origin
    adapter: Origin | None = None
    imatrix_sha256: Sha256 | None = None
    upstream_commit: Commit
    quantizer: Quantizer | None = None
    patches: list[str]
    without: list[str] = []
    skipped_checks: list[str] = []
    outtype: str
    type_flags: list[str] = []
    plan: FitPlan | None = None
    memory: int | None = None  # with --fit-memory: the bytes that llama.cpp takes to run it, in `context` tokens
    context: int | None = None
    rounding: Rounding | None = None
    model_name: str | None = None
    architecture: str | None = None
    pre_tokenizer: str | None = None
    license: str | None = None
    chat_template_sha256: Sha256 | None = None  # of --chat-template's text
    added_stops: list[int] = []  # the ids that --stop-token, or the end of a turn, added to the source's
    upstream_args: list[str] = []
    libraries: dict[str, str]
    outputs: list[OutputFile]
    verdict: str | None = None  # one of those above; none before format 3
    checks: Checks = {}
    quality: dict[str, float] = {}  # those of QUALITIES that the proof measured; a release measures more
    fingerprint: Sha256 | None = None  # set in a release, so that a later run can tell if the file is up to date


class ImatrixManifest(Stored):
    """NAME.imatrix.manifest.json: what an imatrix was measured on."""

    FORMAT: ClassVar[int] = 2

    format: int = FORMAT
    source: Origin
    adapter: Origin | None = None
    upstream_commit: Commit
    calibration_sha256: Sha256 | None  # none, if the imatrix was given
    output: OutputFile
    fingerprint: Sha256 | None = None

    @property
    def outputs(self) -> list[OutputFile]:
        return [self.output]
