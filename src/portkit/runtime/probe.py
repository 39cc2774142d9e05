"""Runs a GGUF in portkit's probe (probes/probe.cpp), a llama.cpp program that answers a JSON request with JSON."""

import json
import os
import re
import struct
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from portkit.errors import ConversionError, OutOfResources
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.types import tensor_type
from portkit.runtime.build import PROBE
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

BATCH, TEMPLATE_SECONDS = 512, 30
PIECE = 2**23  # bytes of a weight that a paged run multiplies at once
PATHS = {"logits", "embeddings", "layers", "encoder_layers"}  # the keys of a run that name files
WANTS = "portkit wants "
# A file with this key can't be paged: llama.cpp makes tensors of its own for it, and only as it reads the weights.
UNPAGED = "prism.hadamard.version"


def _escaped(path: str | Path) -> str:
    """Percent-encode a path, since JSON can't hold one that isn't UTF-8."""
    return quote(os.fsencode(path and Path(path).absolute()))


@dataclass(frozen=True)
class ProbeEngine(Engine):
    def probe(self) -> "ProbeEngine":
        return self

    def ask(self, gguf: Path, flags: Flags = (), **request: Any) -> tuple[dict[str, Any], str]:
        """Send the probe a request, and return its answer and log. Without `runs`, only the vocabulary is loaded."""
        pages = self.paged and "runs" in request and (self.f32 or not (self.device or self.arguments))
        model = GgufModel.read(gguf) if pages else None
        if model and UNPAGED not in model.header.metadata:
            places = {name: [_escaped(path), tensor.offset] for name, (path, tensor) in model.tensors.items()}
            request["paging"] = {"places": places, "in_f32": self.f32, "served": bool(self.feed), "piece": PIECE}
        elif model and self.f32:
            with f32_copy(gguf, self) as copy:
                return replace(self, paged=False).ask(copy, flags, **request)
        request_path, answer_path = self.scratch / "question.json", self.scratch / "answer.json"
        defaults = {"vocabulary_only": "runs" not in request, "texts": [], "chats": []}
        runs = [run | {key: _escaped(run[key]) for key in run.keys() & PATHS} for run in request.get("runs", ())]
        request_path.write_text(json.dumps(defaults | request | {"runs": runs}))
        answer_path.write_text("{}")

        seconds = TEMPLATE_SECONDS if request.get("chats") else None

        def start(flags: Flags, env: Mapping[str, str]) -> tuple[int, str]:
            if "paging" not in request:
                return self.runtime.run(
                    PROBE, request_path, answer_path, *flags, cwd=self.cwd, env=env, seconds=seconds
                )
            # Threads that spin while they wait for the next piece would take the cores that are making it.
            env, reply = {**env, "OMP_WAIT_POLICY": "passive"}, self._serve if self.feed else None
            return self.runtime.run(PROBE, request_path, answer_path, *flags, cwd=self.cwd, env=env, reply=reply)

        engine = self if "runs" in request else replace(self, device=None)
        began = time.monotonic()
        code, log = engine.launch(start, gguf, flags)
        if seconds and time.monotonic() - began >= seconds:
            return {"error": f"The chat template runs for over {seconds} seconds."}, log
        answer: dict[str, Any] = json.loads(answer_path.read_text(encoding="utf-8") or "{}")
        return answer | ({"error": load_failure(answer.get("error", log))} if code else {}), log

    def _serve(self, line: str, write: Callable[[Any], None]) -> bool:
        """If the line asks for a weight, send its pieces as probes/paging.h reads them."""
        if not self.feed or not line.startswith(WANTS):
            return line.isspace()
        sent = False

        def send(kind: str, data: Any) -> None:
            nonlocal sent
            write(struct.pack("=qq", tensor_type(kind).number, memoryview(data).nbytes))
            write(data)
            sent = True

        self.feed(line.removeprefix(WANTS).rstrip("\n"), send)
        if not sent:
            write(struct.pack("=qq", -1, 0))
        return True

    def vocabulary(self, gguf: Path, **request: Any) -> dict[str, Any]:
        answer, log = self.ask(gguf, **request)
        if "error" in answer:
            raise ConversionError(answer["error"], log)
        return answer

    def tokenize(self, gguf: Path, texts: Sequence[str], special: bool = True) -> tuple[SpecialTokens, list[list[int]]]:
        requests = [{"text": text, "wrapped": not i, "specials": special} for i, text in enumerate(["a", "a", *texts])]
        answer = self.vocabulary(gguf, texts=requests)
        (wrapped, bare, *ids), model = answer["texts"], answer["model"]
        bos = wrapped[0] if wrapped[: len(bare)] != bare else None
        eos, start = (model[key] if model[key] >= 0 else None for key in ("eos", "decoder_start"))
        return SpecialTokens(bos, eos, frozenset(model["stops"]), start), ids

    def split(self, gguf: Path, text: str) -> tuple[int | None, list[int]]:
        """Return the BOS id, and the text's ids as llama-perplexity would tokenize it."""
        specials, (ids,) = self.tokenize(gguf, [text], special=False)
        bos = specials.bos if specials.decoder_start is None else specials.decoder_start
        return bos, ids if bos is None else [bos, *ids]

    def load(self, gguf: Path) -> Evaluation:
        answer, log = self.ask(gguf, ["-c", "128"], runs=[])
        return Evaluation(log, "loaded" in answer, answer.get("error", ""))

    def load_header(self, gguf: Path) -> Evaluation:
        """Build the model's graph without reading a weight."""
        answer, log = self.ask(gguf, ["-c", "256"], runs=[], weights=False)
        error = re.sub(r"^(\S*/|llama_model_load: error loading model: )", "", answer.get("error", ""))
        return Evaluation(log, not error, error, window=answer.get("model", {}).get("window"))

    def evaluate(self, gguf: Path, text: str, context: int, exact: bool = True, chunks: int = CHUNKS) -> Evaluation:
        from portkit.runtime.metrics import each_passage, perplexity

        try:
            bos, ids = self.split(gguf, text)
        except OutOfResources:
            raise
        except ConversionError as error:
            return Evaluation(error.detail, False, str(error))
        if len(ids) < 2 * context:
            if (evaluation := self.load(gguf)).loaded:
                raise corpus_too_short(context)
            return evaluation
        evaluation, _ = self.run(gguf, Passages.cut(ids, bos, context, chunks), exact=exact)
        logits = evaluation.scores
        return replace(
            evaluation, perplexity=round(perplexity(logits.passages, each_passage(logits)), 4) if logits else None
        )

    def run(
        self, gguf: Path, passages: Passages, *, exact: bool = True, states: bool = False, **wanted: Any
    ) -> tuple[Evaluation, dict[str, Any]]:
        """Run the passages, and return their scores and the probe's answer for the first.

        `wanted` adds to or overrides each run's request. With `states`, the last hidden states replace the logits.
        """
        return self.run_all(gguf, [passages], exact=exact, states=states, **wanted)[0]

    def run_all(
        self, gguf: Path, texts: Sequence[Passages], *, exact: bool = True, states: bool = False, **wanted: Any
    ) -> list[tuple[Evaluation, dict[str, Any]]]:
        """Do `run` for each set of passages. A paged engine reads the weights once for them all."""
        folders, runs, firsts = [Path(tempfile.mkdtemp(dir=self.scratch)) for _ in texts], list[Any](), []
        for passages, folder in zip(texts, folders, strict=True):
            firsts.append(len(runs))
            common = {"positions": passages.positions, "first": passages.first, "long_rope": passages.long_rope}
            for number, ids in enumerate(passages.inputs):
                runs.append(
                    common | {"tokens": ids, "embeddings" if states else "logits": f"{folder}/{number}"} | wanted
                )
        length = max(len(passages.tokens[0]) for passages in texts)
        sizes = ["-c", str(length), *(word for flag in ("-b", "-ub") for word in (flag, str(min(length, BATCH))))]
        answer, log = self.ask(gguf, [*sizes, *(EXACT if exact else ())], runs=runs)
        if "error" in answer:
            return [(Evaluation(log, "loaded" in answer, answer["error"]), {}) for _ in texts]
        width, window = answer["model"]["width" if states else "vocabulary"], answer["model"]["window"]
        return [
            (Evaluation(log, True, "", Logits(passages, folder, width), window=window, rotated=run["rotated"]), run)
            for passages, folder, run in zip(texts, folders, (answer["runs"][i] for i in firsts), strict=True)
        ]
