"""Defines Checkpoint, Adapter and TensorInfo: what configs, tokenizer files and tensor headers say of a model."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from portkit.checkpoint.hub.streaming import RemoteFile
from portkit.checkpoint.sentence_modules import Sentence, read_sentence
from portkit.checkpoint.source import Source
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.gguf_file.model import GgufModel

BITS = {
    "F64": 64, "I64": 64, "U64": 64, "F32": 32, "I32": 32, "U32": 32, "F16": 16, "BF16": 16, "I16": 16, "U16": 16,
    "I8": 8, "U8": 8, "BOOL": 8, "F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "F4": 4,
}  # fmt: skip
HEADS = ("lm_head.weight", "embed_out.weight")
EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|wte|shared|embed_in|embeddings?|word_embeddings|tok_embeddings)\.weight$")
OTHER_TOWERS = re.compile(r"vis(ual|ion)|audio|image|projector|connector|talker|token2wav|code2wav")
TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "lm_config")


def text_level(config: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a config that holds the language model's settings."""
    return next((config[key] for key in TEXT_CONFIGS if isinstance(config.get(key), dict)), config)


class Read(Protocol):
    def __call__(self, info: "TensorInfo", rows: slice = ..., columns: slice = ...) -> Any:
        """Return a slice as a numpy matrix, with floats as float32. Leading axes are flattened; 1-D is one column."""


class Computation(Protocol):
    def rows(self, read: Read, start: int, stop: int) -> Any:
        """Compute these rows of a tensor that is stored in no file, in the form that `read` returns."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    key: str  # its name in the file
    file: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    offset: int | None = None  # None in a .bin file, and with a recipe
    recipe: Computation | None = None  # computes the values on demand
    note: bytes = b""  # the bytes of a tiny metadata tensor, such as a quant_state or weight_shape
    by_mlx: bool = False
    remote: RemoteFile | None = None  # set if streamed from the hub; `file` is then only a name

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * BITS[self.dtype] // 8


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter."""

    source: Source
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    weights: Path
    files: dict[str, Path]
    texts: dict[str, str]
    base_is_quantized: bool = False


@dataclass(frozen=True)
class StandIn:
    """A class of the converter's that converts a checkpoint in place of its own."""

    architecture: str
    model_type: str
    old_prefix: str = ""  # tensors without it belong to a head that the stand-in doesn't have
    new_prefix: str = ""


@dataclass(frozen=True)
class ChatChanges:
    """How the output's chat format differs from the tokenizer files', whether those are the base's or an adapter's."""

    template: str | None = None  # in place of all their templates
    stops: tuple[int, ...] = ()  # token ids, besides their stop tokens


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: dict[str, Any]
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # by name, without training wrappers' prefixes
    weights: dict[str, Path] = field(default_factory=dict)  # the files that hold them
    files: dict[str, Path] = field(default_factory=dict)  # every other file that upstream may read
    texts: dict[str, str] = field(default_factory=dict)  # clean copies of the text files among those
    ignored: tuple[str, ...] = ()  # weight files that were not chosen
    headers_only: bool = False  # the weight files hold only their headers
    unrecognised: str | None = None  # why this is no transformers checkpoint; upstream may still know its layout
    adapter: Adapter | None = None  # set when an adapter for this base is being converted
    vocabulary: Vocabulary | None = None
    derived: bool = False  # `tensors` is a view of the stored ones: decoded, merged, rearranged or streamed
    streamed: dict[str, RemoteFile] = field(default_factory=dict)  # the weight files that stay on the hub
    stand_in: StandIn | None = None
    chat_changes: ChatChanges = ChatChanges()
    gguf: GgufModel | None = None  # set if the source is itself a GGUF, of which only the vocabulary is read
    original: "Checkpoint | None" = None  # set in the view that presents it as its stand-in

    def with_config(self, config: dict[str, Any]) -> "Checkpoint":
        return replace(self, config=config, texts=self.texts | {"config.json": json.dumps(config)})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The language model's settings, wherever the config nests them."""
        return self.config | text_level(self.config)

    @cached_property
    def sentence(self) -> Sentence:
        """The sentence-transformers modules. Raises InputError if modules.json, or a file it names, is damaged."""
        return Sentence() if self.adapter else read_sentence(self.texts, self.files)

    @property
    def model_type(self) -> str:
        return str(self.settings.get("model_type") or "")

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or self.settings.get("architectures") or [""])[0])

    @property
    def rope(self) -> dict[str, Any]:
        """The RoPE settings of the full-attention layers, from `rope_parameters` or the older `rope_scaling`."""
        rope = self.settings.get("rope_parameters") or self.settings.get("rope_scaling") or {}
        rope = rope.get("full_attention") or rope
        theta = self.settings.get("rope_theta") or self.settings.get("rotary_emb_base")
        return {"rope_theta": theta, "rope_type": rope.get("type") or "default", **rope}

    @cached_property
    def head_size(self) -> int | None:
        """The size of an attention head. If the config's old and new keys disagree, the tensor shapes decide."""
        stated = [self.settings[key] for key in ("head_dim", "attention_head_dim") if self.settings.get(key)]
        rows = {info.shape[0] for name, info in self.tensors.items() if name.endswith("q_proj.weight") and info.shape}
        matching = [size for size in stated if size * self.settings.get("num_attention_heads", 0) in rows]
        return next(iter(matching + stated), None)

    @cached_property
    def head(self) -> str | None:
        return self._language_tensor([name for name in self.tensors if name.endswith(HEADS)])

    @cached_property
    def embeddings(self) -> str | None:
        return self._language_tensor([name for name in self.tensors if EMBEDDINGS.search(name)])

    def _language_tensor(self, names: list[str]) -> str | None:
        return min(
            (name for name in names if not OTHER_TOWERS.search(name) and "mtp" not in name), key=len, default=None
        )
