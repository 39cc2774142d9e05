"""Defines release.json, the record from which a release's card, chart and Modelfile are generated."""

from typing import ClassVar

from portkit.checks import NOT_RUN
from portkit.conversion.manifest import SUFFIX, Origin, OutputFile
from portkit.inference.memory import Memory
from portkit.stored import Checks, Commit, Record, Sha256, Stored

RECORD, CARD, CHART = "release.json", "README.md", "quality.svg"
TEMPLATE, PARAMS = "template", "params"  # what the hub gives to `ollama run hf.co/...`


class ReleaseEntry(Record):
    """The files, size and measured quality of one output type."""

    type: str
    outputs: list[OutputFile]
    manifest: str
    size: int
    memory: int = 0  # to run it with its projector, in a context of `Release.context` tokens
    memory_by_context: list[Memory] = []  # without the projector; empty if there was no runtime to ask
    bits_per_weight: float | None = None
    uses_imatrix: bool = False
    mean_kl: float | None = None
    kl_standard_error: float | None = None
    positions: int | None = None  # on which the KL was measured
    top1_agreement: float | None = None
    continuations: int | None = None  # greedy ones, from the file and from the source
    equal_continuations: int | None = None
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
    adapter: Origin | None = None  # that was merged into the source
    base_model: str | None
    base_license: str | None = None  # if the release has another
    repo: str | None = None  # where it is uploaded
    branch: str | None = None
    card: dict[str, str | list[str]]  # inherited from the source's card: its licence, languages and task
    kind: str
    upstream_commit: Commit
    files: list[ReleaseEntry]  # the largest first
    projector: ReleaseEntry | None = None
    imatrix: OutputFile | None = None
    licence_files: list[str] = []
    failed: dict[str, str] = {}
    recommended: str | None = None  # an output type
    parameters: int = 0
    trained_context: int = 0
    context: int = 0  # that the commands use
    run: str = ""
    serve: list[str] = []  # llama-server's flags, besides the files
    prompt_format: str | None = None
    notes: list[str] = []  # on how to run the model
    stops: list[str] = []
    sampling: dict[str, int | float] = {}
    largest_file: int
    command: str  # reproduces the same bytes
    runs_in_ollama: bool = False
    ollama_template: str | None = None
    ollama_limit: str | None = None  # why it doesn't run there, or what its template there leaves out
    all_use_imatrix: bool = False  # whether every type that can use an imatrix does
    code: Sha256 | None = None  # a hash of portkit's code and of a port's patches
    generated: dict[str, Sha256] = {}  # the card, the chart, Ollama's files and the licences, as portkit wrote them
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
