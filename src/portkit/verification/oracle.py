"""What a right GGUF must do. Stored as a port's oracle.json, it stands in for the source model."""

import hashlib
from collections.abc import Iterable
from typing import ClassVar

from portkit.stored import Record, Sha256, Stored

MAX_BYTES = 200_000
CLIP = 16  # an oracle knows nothing further below the best token


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode("utf-8", "surrogateescape")).hexdigest()


class Concession(Record):
    """The ids that llama.cpp gives where it is known to be unable to follow tokenizer.json."""

    reason: str
    ids: list[int]


class TokenProbe(Record):
    text: str
    ids: list[int]
    concessions: list[Concession] = []


class Tokens(Record):
    probes: list[TokenProbe] = []  # none if the source has no tokenizer.json
    bos: int | None = None
    stops: list[int]
    templates: dict[str, Sha256]
    merges_sha256: Sha256 | None = None
    ordinary_spans: list[tuple[int, int]] = []  # the ids that are not added tokens
    ordinary_sha256: Sha256 | None = None
    without_rows: list[str] = []


class Settings(Record):
    norm_epsilon: float | None = None
    rope_base: float | None = None
    rope_factor: float | None = None
    context_length: int | None = None
    window: int | None = None  # of the layers that attend to a window or a chunk; 0 if none does
    others: dict[str, float] = {}  # by the file's key, after the architecture's name


class StoredLogits(Record):
    """For the second half of each chunk, in order."""

    corpus: str
    context: int
    tokens: list[list[int]]
    top_ids: list[list[int]]
    top_log_probabilities: list[list[float]]
    perplexity: float


class TextSample(Record):
    ids: list[int]
    second_from: int | None = None  # where token type 1 starts


class Vectors(Record):
    """Of a model that gives one for each text: an embedding, or scores."""

    kind: str
    pooling: int | None  # llama.cpp's number for the one that the source states
    normalised: bool
    around: list[list[int]]  # the ids before and after a text; or before, between and after a pair
    words: list[int]  # those among which a language model chooses
    samples: list[TextSample]
    outputs: list[list[float]] = []


class Image(Record):
    shape: list[int]  # of its embeddings
    values: list[float]  # at even steps through them


class Oracle(Stored):
    FORMAT: ClassVar[int] = 2
    INDENT: ClassVar[int | None] = None

    format: int = FORMAT
    made_with: str
    quantized_source: bool = False
    max_kl: dict[str, float]  # by file type
    tokens: Tokens
    settings: Settings
    logits: StoredLogits | None = None  # it has these or vectors
    vectors: Vectors | None = None
    image: Image | None = None
