"""The format of oracle.json: a port's stored expected outputs, which stand in for the source model."""

import hashlib
from collections.abc import Iterable
from typing import ClassVar

from portkit.stored import Record, Sha256, Stored

MAX_BYTES = 200_000
CLIP = 16  # an oracle's logits are clipped this far below the top token's


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode("utf-8", "surrogateescape")).hexdigest()


class Concession(Record):
    """The ids that llama.cpp gives for a text where it is known that it can't follow tokenizer.json."""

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
    window: int | None = None  # the size of the sliding window or attention chunk; 0 if no layer has one
    others: dict[str, float] = {}  # by GGUF key, without the architecture prefix


class StoredLogits(Record):
    """The source's top log probabilities for the second half of each chunk, in order."""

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
    """Test inputs and outputs for a model that gives one vector per text: an embedding, or scores."""

    kind: str
    pooling: int | None  # the source's pooling type, as llama.cpp numbers it
    normalised: bool
    around: list[list[int]]  # the ids before and after a text; or before, between and after a pair
    words: list[int]  # the ids of "yes" and "no", for a language model used as a reranker
    samples: list[TextSample]
    outputs: list[list[float]] = []


class Image(Record):
    shape: list[int]  # of its embeddings
    values: list[float]  # evenly spaced samples of the embeddings


class Oracle(Stored):
    FORMAT: ClassVar[int] = 2
    INDENT: ClassVar[int | None] = None

    format: int = FORMAT
    made_with: str
    quantized_source: bool = False
    max_kl: dict[str, float]  # by file type
    tokens: Tokens
    settings: Settings
    logits: StoredLogits | None = None  # an oracle has either logits or vectors
    vectors: Vectors | None = None
    image: Image | None = None
