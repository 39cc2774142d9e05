"""Defines release.json, the record from which a release's card, chart and Modelfile are generated."""

from typing import ClassVar

from portkit.checks import NOT_RUN
from portkit.conversion.manifest import SUFFIX, Origin, OutputFile
from portkit.stored import Checks, Commit, Record, Sha256, Stored

RECORD, CARD, CHART, MODELFILE = "release.json", "README.md", "quality.svg", "Modelfile"


class ReleaseEntry(Record):
    """The files, size and measured quality of one output type."""

    type: str
    outputs: list[OutputFile]
    manifest: str
    size: int
    memory: int = 0  # an estimate, with the projector and a KV cache of `Release.context` tokens
    mean_kl: float | None = None
    top1_agreement: float | None = None
    cosine: float | None = None
    worst_difference: float | None = None
    rounding: str | None = None  # "gptq", unless it is llama-quantize's
    checks: Checks

    @property
    def loss(self) -> float | None:
        """The distance from the source: mean KL, 1 - cosine or the worst score difference, by kind of model."""
        candidates = (self.mean_kl, None if self.cosine is None else 1 - self.cosine, self.worst_difference)
        return next((each for each in candidates if each is not None), None)

    @property
    def measure(self) -> str:
        return "Mean KL" if self.mean_kl is not None else "1 - cosine" if self.cosine is not None else "Worst score"


class Release(Stored):
    FORMAT: ClassVar[int] = 2

    format: int = FORMAT
    name: str
    source: Origin
    base_model: str | None
    card: dict[str, str | list[str]]  # inherited from the source's card: its licence, languages and task
    kind: str
    upstream_commit: Commit
    files: list[ReleaseEntry]  # the largest first
    projector: ReleaseEntry | None = None
    imatrix: OutputFile | None = None
    licence_files: list[str] = []
    failed: dict[str, str] = {}
    recommended: str | None = None  # an output type
    context: int = 0
    run: str = ""
    notes: list[str] = []  # on how to run the model
    stops: list[str] = []
    sampling: dict[str, int | float] = {}
    largest_file: int
    command: str  # reproduces the same bytes
    runs_in_ollama: bool = False
    all_use_imatrix: bool = False  # with --imatrix or --calibration, every type that can use an imatrix does
    code: Sha256 | None = None  # a hash of portkit's code and of a port's patches
    generated: dict[str, Sha256] = {}  # the card, the chart, the Modelfile and the licences, as portkit wrote them
    edits: list[Sha256] = []  # every user-edited version of the card or the Modelfile

    @property
    def entries(self) -> list[ReleaseEntry]:
        return [*self.files, *filter(None, [self.projector])]

    @property
    def is_proven(self) -> bool:
        """Whether every file was compared with the source, as it is unless the user gave --no-verify."""
        checks = (
            check for each in self.entries for name, check in each.checks.items() if name in ("logits", "projector")
        )
        return all(check.result != NOT_RUN for check in checks)

    @property
    def outputs(self) -> dict[str, list[OutputFile]]:
        """The files of each type, smallest first, and of the imatrix, keyed by file name without shard numbers."""
        entries = [*reversed(self.files), *filter(None, [self.projector])]
        by_name = {entry.manifest.removesuffix(SUFFIX): entry.outputs for entry in entries}
        return by_name | ({self.imatrix.file: [self.imatrix]} if self.imatrix else {})

    def entry(self, outtype: str | None) -> ReleaseEntry:
        return next(each for each in self.files if each.type == outtype)
