"""Runs a GGUF in portkit's probe (probes/probe.cpp), a llama.cpp program that answers a JSON request with JSON."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portkit.errors import ConversionError, OutOfResources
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
from portkit.runtime.logs import load_failure

BATCH = 512


@dataclass(frozen=True)
class ProbeEngine(Engine):
    def probe(self) -> "ProbeEngine":
        return self

    def ask(self, gguf: Path, flags: Flags = (), **request: Any) -> tuple[dict[str, Any], str]:
        """Send the probe a request, and return its answer and log. Without `runs`, only the vocabulary is loaded."""
        request_path, answer_path = self.scratch / "question.json", self.scratch / "answer.json"
        defaults = {"vocabulary_only": "runs" not in request, "texts": [], "chats": [], "runs": []}
        request_path.write_text(json.dumps(defaults | request))
        answer_path.write_text("{}")

        def start(flags: Flags, env: Mapping[str, str]) -> tuple[int, str]:
            return self.runtime.run(PROBE, request_path, answer_path, *flags, env=env)

        engine = self if "runs" in request else replace(self, device=None)
        code, log = engine.launch(start, gguf, flags)
        answer: dict[str, Any] = json.loads(answer_path.read_text(encoding="utf-8") or "{}")
        return answer | ({"error": load_failure(answer.get("error", log))} if code else {}), log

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

    def evaluate(self, gguf: Path, text: str, context: int, exact: bool = True) -> Evaluation:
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
        chunks = [ids[i * context : (i + 1) * context] for i in range(min(CHUNKS, len(ids) // context))]
        evaluation, _ = self.run(gguf, Passages(chunks, bos, context // 2), exact=exact)
        logits = evaluation.scores
        return replace(
            evaluation, perplexity=round(perplexity(logits.passages, each_passage(logits)), 4) if logits else None
        )

    def run(
        self, gguf: Path, passages: Passages, *, room: int = 0, exact: bool = True, states: bool = False, **wanted: Any
    ) -> tuple[Evaluation, dict[str, Any]]:
        """Run the passages, and return their scores and the probe's answer for the first.

        `wanted` adds to or overrides each run's request. `room` is the minimum context size, by which the runtime
        chooses among sets of RoPE factors. With `states`, the last hidden states replace the logits.
        """
        path = Path(tempfile.mkdtemp(dir=self.scratch), "logits")
        common = {
            "positions": passages.positions,
            "first": passages.first,
            "embeddings" if states else "logits": str(path),
        }
        length = len(passages.tokens[0])
        sizes = [
            "-c",
            str(max(length, room)),
            *(word for flag in ("-b", "-ub") for word in (flag, str(min(length, BATCH)))),
        ]
        runs = [common | wanted | {"tokens": ids} for ids in passages.inputs]
        answer, log = self.ask(gguf, [*sizes, *(EXACT if exact else ())], runs=runs)
        if "error" in answer:
            return Evaluation(log, "loaded" in answer, answer["error"]), {}
        scores = Logits(passages, path, answer["model"]["width" if states else "vocabulary"])
        return Evaluation(log, True, "", scores, window=answer["model"]["window"]), answer["runs"][0]
