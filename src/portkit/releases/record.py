"""release.json: a release as data. The card, the chart and the Modelfile are made from it alone."""

from typing import ClassVar

from portkit.conversion.manifest import SUFFIX, Origin, OutputFile
from portkit.stored import Checks, Commit, Record, Sha256, Stored

RECORD, CARD, CHART, MODELFILE = "release.json", "README.md", "quality.svg", "Modelfile"


class ReleaseEntry(Record):
    """One type."""

    type: str
    outputs: list[OutputFile]
    manifest: str
    size: int
    memory: int = 0  # an estimate, with the projector and a cache of `Release.context` tokens
    mean_kl: float | None = None
    top1_agreement: float | None = None
    cosine: float | None = None
    worst_difference: float | None = None
    checks: Checks

    @property
    def loss(self) -> float | None:
        """By its kind's measure."""
        found = (self.mean_kl, None if self.cosine is None else 1 - self.cosine, self.worst_difference)
        return next((each for each in found if each is not None), None)

    @property
    def measure(self) -> str:
        return "Mean KL" if self.mean_kl is not None else "1 - cosine" if self.cosine is not None else "Worst score"


class Release(Stored):
    FORMAT: ClassVar[int] = 2

    format: int = FORMAT
    name: str
    source: Origin
    base_model: str | None
    card: dict[str, str | list[str]]  # taken from the source's: its licence, languages and task
    kind: str
    upstream_commit: Commit
    files: list[ReleaseEntry]  # the largest first
    projector: ReleaseEntry | None = None
    imatrix: OutputFile | None = None
    licence_files: list[str] = []
    failed: dict[str, str] = {}
    recommended: str | None = None  # a type
    context: int = 0
    run: str = ""
    notes: list[str] = []  # on running it
    stops: list[str] = []
    sampling: dict[str, int | float] = {}
    largest_file: int
    command: str  # that gives the same bytes
    runs_in_ollama: bool = False
    all_use_imatrix: bool = False  # an imatrix or a text was given, so every type that can use one does
    code: Sha256 | None = None  # a hash of portkit's code and of a port's patches
    generated: dict[str, Sha256] = {}  # the card, the chart, the Modelfile and the licences, as portkit wrote them
    edits: list[Sha256] = []  # every version of the card or the Modelfile that the user's edits have made

    @property
    def entries(self) -> list[ReleaseEntry]:
        return [*self.files, *filter(None, [self.projector])]

    @property
    def outputs(self) -> dict[str, list[OutputFile]]:
        """The files of each type and of the imatrix, by the name that their manifest goes by, smallest type first."""
        entries = [*reversed(self.files), *filter(None, [self.projector])]
        found = {entry.manifest.removesuffix(SUFFIX): entry.outputs for entry in entries}
        return found | ({self.imatrix.file: [self.imatrix]} if self.imatrix else {})

    def entry(self, outtype: str | None) -> ReleaseEntry:
        return next(each for each in self.files if each.type == outtype)
