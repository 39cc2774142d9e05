"""release.json: a release as data. The card, the chart and the Modelfile are made from it alone."""

from portkit.conversion.manifest import Origin, OutputFile
from portkit.findings import Verdict
from portkit.stored import Commit, Record, Sha256, Stored

RECORD, CARD, CHART, MODELFILE = "release.json", "README.md", "quality.svg", "Modelfile"


class Entry(Record):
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
    checks: dict[str, Verdict]

    @property
    def loss(self) -> float | None:
        """By its kind's measure."""
        found = (self.mean_kl, None if self.cosine is None else 1 - self.cosine, self.worst_difference)
        return next((each for each in found if each is not None), None)

    @property
    def measure(self) -> str:
        return "Mean KL" if self.mean_kl is not None else "1 - cosine" if self.cosine is not None else "Worst score"


class Matrix(Stored):
    """NAME.imatrix.manifest.json."""

    source: Origin
    upstream_commit: Commit
    calibration_sha256: Sha256 | None  # none, if the matrix was given
    output: OutputFile


class Release(Stored):
    name: str
    source: Origin
    base_model: str | None
    card: dict[str, str | list[str]]  # taken from the source's: its licence, languages and task
    kind: str
    upstream_commit: Commit
    files: list[Entry]  # the largest first
    projector: Entry | None = None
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

    def entry(self, outtype: str | None) -> Entry:
        return next(each for each in self.files if each.type == outtype)
