"""Defines `Engine`, the interface for running a GGUF over a text in llama.cpp, and its inputs and results."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from portkit.errors import InputError
from portkit.runtime.binaries import Runtime
from portkit.system.files import link

if TYPE_CHECKING:
    from portkit.runtime.probe import ProbeEngine

CONTEXT, CHUNKS = 128, 4
# With the default f16 KV cache and flash attention, even a correct f32 file is 2e-3 from the reference.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
Flags = Sequence[str | Path]
# Gets a tensor's name, and a function to call with the type and the bytes of each piece. If it sends none, the file's
# own values are used.
Feed = Callable[[str, Callable[[str, Any], None]], None]


class Unsupported(InputError):
    """This runtime lacks a feature. A check that needs the feature is reported as not run."""


@dataclass(frozen=True)
class Passages:
    """Token sequences of equal length. Each token from `first` on, except the last, predicts the next."""

    tokens: list[list[int]]
    bos: int | None  # it replaces each sequence's first token
    first: int
    positions: tuple[int, ...] = ()  # for RoPE, if not 0, 1, 2 and so on
    long_rope: bool = False  # whether llama.cpp is to use the RoPE factors of a long context

    @classmethod
    def cut(cls, ids: list[int], bos: int | None, length: int, count: int) -> "Passages":
        """Return a text's first passages. Several are scored in their second half, as llama-perplexity does."""
        rows = [ids[i * length : (i + 1) * length] for i in range(min(count, len(ids) // length))]
        return cls(rows, bos, length // 2 if count > 1 else 0)

    def spread(self, far: int) -> "Passages":
        """Return the same tokens, at evenly spaced positions from 0 to `far` - 1."""
        count = len(self.tokens[0])
        return replace(self, positions=tuple(i * (far - 1) // (count - 1) for i in range(count)))

    @property
    def inputs(self) -> list[list[int]]:
        return [[row[0] if self.bos is None else self.bos, *row[1:]] for row in self.tokens]


@dataclass(frozen=True)
class Logits:
    """The runtime's logits, in a folder with a file of float32 for each passage."""

    CLIP: ClassVar[float] = float("inf")  # logits further than this below the top one are clipped

    passages: Passages
    path: Path
    vocabulary: int

    def of(self, number: int) -> Any:
        import numpy as np

        return np.fromfile(self.path / str(number), np.float32).reshape(-1, self.vocabulary)[:-1]


@dataclass(frozen=True)
class Evaluation:
    log: str
    loaded: bool
    failure: str  # why there are no scores
    scores: Logits | None = None
    perplexity: float | None = None
    window: int | None = None  # the sliding window that the runtime uses, or 0; None if it doesn't tell
    vectors: list[list[float]] | None = None  # in place of scores: one for each text
    around: list[list[int]] | None = None  # and the ids that the runtime puts around a text, or around a pair
    rotated: bool = False  # whether the passages' own positions reached a RoPE


@dataclass(frozen=True)
class SpecialTokens:
    """A model's special tokens, as the runtime reports them."""

    bos: int | None  # if it adds one
    eos: int | None
    stops: frozenset[int]
    decoder_start: int | None = None  # of an encoder-decoder


@dataclass(frozen=True)
class Engine(ABC):
    """Runs GGUFs in one runtime, on one device. `Runtime.engine` chooses the subclass."""

    runtime: Runtime
    scratch: Path
    device: str | None = None
    lora: Path | None = None  # an adapter to run on top of the model
    arguments: tuple[str, ...] = ()  # the user's own flags
    paged: bool = False  # whether to read each weight only when it is needed, where the engine can
    f32: bool = False
    feed: Feed | None = None

    @property
    def cwd(self) -> Path | None:
        """The folder to run in, if the user's flags may name files relative to it."""
        return Path() if self.arguments else None

    def probe(self) -> "ProbeEngine":
        """Return the engine for questions that only portkit's probe answers. Raise Unsupported if there is none."""
        raise Unsupported("This --runtime has no probe. Leave the flag out to use portkit's own build.")

    def on_host(self) -> Self:
        """Return the engine on the CPU, without the user's flags."""
        return replace(self, device=None, arguments=())

    def in_f32(self, feed: Feed | None = None) -> Self:
        """Return the engine with every weight in F32, so that llama.cpp rounds no activation. `feed` replaces them."""
        return replace(self, paged=True, f32=True, feed=feed)

    @abstractmethod
    def tokenize(self, gguf: Path, texts: Sequence[str]) -> tuple[SpecialTokens, list[list[int]]]:
        """Return the special tokens and each text's ids, without BOS. Raise ConversionError if the vocabulary fails."""

    @abstractmethod
    def load(self, gguf: Path) -> Evaluation: ...

    @abstractmethod
    def evaluate(self, gguf: Path, text: str, context: int, exact: bool = True, chunks: int = CHUNKS) -> Evaluation:
        """Score the second half of each of the text's first chunks, or all of a single one if the engine can.

        Unless `exact`, the runtime keeps its default KV cache and attention.
        """

    def launch(
        self, start: Callable[[Flags, Mapping[str, str]], tuple[int, str]], gguf: Path, flags: Flags
    ) -> tuple[int, str]:
        """Call `start` with llama-perplexity's flags and the environment, and return its exit status and log."""
        lora = self.scratch / "lora.gguf"
        placement = ["-ngl", "999", "-v"] if self.device else ["--device", "none", "-lv", "4"]
        if self.lora:  # the flag splits its value at commas
            flags = [*flags, "--lora", lora if lora.exists() else link(lora, self.lora)]
        # The user's flags may override ours, but --rpc among them has to precede --device.
        flags = ["-m", gguf, "--no-warmup", *flags, *placement, *self.arguments]
        for device in device_spellings(self.device) if self.device else [None]:
            code, log = start(
                [*flags, "--device", device] if device else flags, {"GGML_SCHED_DEBUG": "2"} if device else {}
            )
            if not is_device_missing(log):
                break
        if code and (
            usage := re.search(r"error: invalid argument.*|error while handling argument \"(?!--device).*", log)
        ):
            raise InputError(f"The runtime rejects its arguments ({usage[0]}). Check the words after `--`.", log)
        return code, log


def corpus_too_short(context: int) -> InputError:
    return InputError(f"The corpus is too short: it needs {2 * context} tokens. Give --corpus a longer text.")


def is_device_missing(log: str) -> bool:
    return "invalid device" in log


def device_spellings(device: str) -> list[str]:
    """Return a device's name with and without a final 0. Some builds number their only device (ET0); others don't."""
    other = (name.removesuffix("0") if name[-1:].isdigit() else f"{name}0" for name in device.split(","))
    return list(dict.fromkeys([device, ",".join(other)]))
