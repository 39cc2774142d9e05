"""Runs a GGUF in llama.cpp's own programs, for a --runtime that has no probe. Some answers come from their logs."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from portkit.errors import ConversionError, DiskFull
from portkit.runtime.engine import (
    CHUNKS,
    EXACT,
    Engine,
    Evaluation,
    Flags,
    Logits,
    Passages,
    SpecialTokens,
    corpus_too_short,
)
from portkit.runtime.f32_copy import f32_copy
from portkit.runtime.logs import load_failure

EMPTY_DUMP, DUMP_HEADER = 12, 20  # bytes: signature and context size; then also vocabulary size and chunk count
# Matches the last line of llama-perplexity's log, however the run ends.
LAST_LINE = re.compile(
    r"Final estimate|negative standard deviation|you need at least|failed to (decode|open)|unable to load model"
    r"|failed to create context|error: invalid argument|error while handling argument"
)


@dataclass(frozen=True)
class Dump(Logits):
    """Log-probabilities in 16 bits, in the format of llama.cpp's tools/perplexity/perplexity.cpp."""

    CLIP: ClassVar[float] = 16

    @classmethod
    def read(cls, path: Path, bos: int | None) -> "Dump":
        context, vocabulary, chunks = map(int, np.fromfile(path, np.int32, 3, offset=8))
        tokens = np.fromfile(path, np.int32, chunks * context, offset=DUMP_HEADER).reshape(chunks, context)
        dump = cls(Passages(tokens.tolist(), bos, context // 2), path, vocabulary)
        dump.of(chunks - 1)  # raises if the file is truncated
        return dump

    def of(self, number: int) -> Any:
        chunks, context = np.shape(self.passages.tokens)
        row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", self.vocabulary + self.vocabulary % 2)])
        shape = (chunks, context - 1 - self.passages.first)
        rows = np.memmap(self.path, row, "r", DUMP_HEADER + 4 * chunks * context, shape)[number]
        return np.asarray(rows["least"][:, None] + rows["scale"][:, None] * rows["steps"][:, : self.vocabulary])


@dataclass(frozen=True)
class PerplexityEngine(Engine):
    def _ids(self, gguf: Path, text: str, *flags: str) -> list[int]:
        text_path, ids_path = self.scratch / "text", self.scratch / "ids"
        text_path.write_bytes(text.encode())
        arguments = ["-m", str(gguf), "-f", str(text_path), "--ids", "--no-escape", *flags]
        code, log = self.runtime.run(
            "llama-tokenize", *arguments, stdout=ids_path, whole=lambda code, log: not code or "could not" in log
        )
        match = re.search(r"^\[[\d, ]*\]$", ids_path.read_text(errors="replace"), re.MULTILINE)
        if code or not match:
            raise ConversionError(f"llama-tokenize failed: {load_failure(log)}", log)
        return list(json.loads(match[0]))

    def _bos(self, gguf: Path) -> int | None:
        bare, wrapped = self._ids(gguf, "a", "--no-bos"), self._ids(gguf, "a")
        return wrapped[0] if wrapped[: len(bare)] != bare else None

    def tokenize(self, gguf: Path, texts: Sequence[str]) -> tuple[SpecialTokens, list[list[int]]]:
        bos, last_line = self._bos(gguf), "max token length"
        for flags in (["-v"], []):  # older builds have no -v, and log everything anyway
            _, log = self.runtime.run("llama-tokenize", "-m", gguf, "--stdin", *flags, hold_until=last_line)
            if last_line in log:
                break
        eos = re.search(r"EOS token += (\d+)", log)
        stops = frozenset(map(int, re.findall(r"EOG token += (\d+)", log)))
        return SpecialTokens(bos, int(eos[1]) if eos else None, stops), [
            self._ids(gguf, text, "--no-bos") for text in texts
        ]

    def _perplexity(
        self, gguf: Path, text: str, context: int, exact: bool, chunks: int = CHUNKS
    ) -> tuple[int, str, Path]:
        def start(flags: Flags, env: Mapping[str, str]) -> tuple[int, str]:
            return self.runtime.run(
                "llama-perplexity", *flags, cwd=self.cwd, env=env, whole=lambda _, log: bool(LAST_LINE.search(log))
            )

        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "text").write_bytes(text.encode())
        flags: list[str | Path] = ["-f", folder / "text", "-c", str(context), "-b", str(context), "--no-escape"]
        flags += ["--chunks", str(chunks), "--kl-divergence-base", folder / "dump", *(EXACT if exact else ())]
        flags += ["--override-kv", "tokenizer.ggml.add_eos_token=bool:false"]
        return *self.launch(start, gguf, flags), folder / "dump"

    def load(self, gguf: Path) -> Evaluation:
        _, log, dump = self._perplexity(gguf, "a", 128, True)
        return Evaluation(log, dump.exists(), load_failure(log))  # the dump is opened once the model has loaded

    def evaluate(self, gguf: Path, text: str, context: int, exact: bool = True, chunks: int = CHUNKS) -> Evaluation:
        with f32_copy(gguf, self) if self.f32 else nullcontext(gguf) as runnable:
            code, log, path = self._perplexity(runnable, text, context, exact, chunks)
        failed = Evaluation(log, path.exists(), load_failure(log))
        if not shutil.disk_usage(self.scratch).free:  # llama-perplexity doesn't notice that its dump is cut short
            raise DiskFull("llama-perplexity", log)
        if code or not path.exists():
            return failed
        if path.stat().st_size <= EMPTY_DUMP:
            raise corpus_too_short(context)
        try:
            dump = Dump.read(path, self._bos(gguf))
        except (ValueError, ConversionError):
            return failed
        logged_ppl = re.search(r"Final estimate: PPL = ([\d.]+) ", log)  # the dump's values are rounded and clipped
        return Evaluation(log, True, "", dump, float(logged_ppl[1]) if logged_ppl else None)
