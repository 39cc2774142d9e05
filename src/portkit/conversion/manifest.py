"""OUTFILE.manifest.json: what a file was made from. It holds no path and no time, so it is repeatable too."""

from typing import ClassVar

from portkit.findings import Verdict
from portkit.fitting.plan import Plan
from portkit.stored import Commit, Record, Sha256, Stored

SUFFIX, MATRIX_SUFFIX = ".manifest.json", ".imatrix"

QUALITIES = ("mean_kl", "top1_agreement", "cosine", "worst_difference")


class Origin(Record):
    repo: str | None = None
    revision: Commit | None = None
    subfolder: str | None = None
    files: dict[str, Sha256]


class OutputFile(Record):
    file: str
    size: int
    sha256: Sha256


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
    FORMAT: ClassVar[int] = 2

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
    plan: Plan | None = None
    model_name: str | None = None
    pre_tokenizer: str | None = None
    upstream_args: list[str] = []
    libraries: dict[str, str]
    outputs: list[OutputFile]
    checks: dict[str, Verdict] = {}
    quality: dict[str, float] = {}  # of those that verifying measured
