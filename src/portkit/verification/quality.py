"""Measures what quantizing has cost a text-generation model, closely enough to rank a release's files."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checks import Check
from portkit.errors import ConversionError
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Logits, Passages
from portkit.runtime.probe import ProbeEngine
from portkit.system import worker
from portkit.system.files import remove_tree
from portkit.verification.reference import Reference
from portkit.verification.sharing import shared_result

if TYPE_CHECKING:
    from portkit.verification import reference_jobs
else:
    reference_jobs = worker.module("portkit.verification.reference_jobs")

TEXT = Path(__file__).with_name("quality.txt")  # calibration never sees it
POSITIONS, LENGTH = 4096, 257  # a passage's last token is only predicted
CONTINUATIONS, CONTINUED = 16, 32  # how many, and their tokens; each prompt has as many
LOGITS_AT_ONCE = 2**26
Predict = Callable[[Passages], Sequence[Any]]  # returns the logits of each passage


@dataclass(frozen=True)
class Scores:
    """A file's distance from its source, with a row for each passage and a column for each position."""

    kl: Any
    is_top1_equal: Any

    @property
    def figures(self) -> dict[str, float]:
        return {
            "mean_kl": max(0.0, float(self.kl.mean())),
            "kl_standard_error": float(self.kl.std(ddof=1) / math.sqrt(self.kl.size)),
            "top1_agreement": float(self.is_top1_equal.mean()),
            "positions": self.kl.size,
        }


def measure_quality(engine: ProbeEngine, model: GgufModel, reference: Reference) -> dict[str, float]:
    """Return the file's mean KL with its standard error, and how many greedy continuations equal the source's."""
    bos, ids = engine.split(model.first, TEXT.read_text(encoding="utf-8"))
    prompts = Passages(_cut(ids, min(CONTINUED, _length(model) // 2), CONTINUATIONS), bos, 0)
    figures = score(engine, model, in_transformers(reference)).figures
    return figures | _compare_continuations(engine, model, reference, prompts)


def in_transformers(reference: Reference) -> Predict:
    return lambda passages: _required(reference.logits([passages]))[0]


def in_llama_cpp(engine: ProbeEngine, model: GgufModel, folder: Path | None = None) -> Predict:
    """Return the predictions of another GGUF. They are kept in `folder`, if one is given."""
    from portkit.runtime.metrics import each_passage

    def predict(passages: Passages) -> list[Any]:
        rows = list(each_passage(logits := _run(engine, model, passages)))
        remove_tree(logits.path)
        return rows

    return lambda passages: shared_result(folder, passages, partial(predict, passages))


def _length(model: GgufModel) -> int:
    return min(LENGTH, model.header.count("context_length") or LENGTH)


def score(engine: ProbeEngine, model: GgufModel, source: Predict, positions: int = POSITIONS) -> Scores:
    """Compare the file's predictions with the source's, on at least so many positions of the text."""
    import numpy as np

    from portkit.runtime.metrics import kl_divergence

    length, own = min(_length(model), positions + 1), in_llama_cpp(engine, model)
    bos, ids = engine.split(model.first, TEXT.read_text(encoding="utf-8"))
    passages = _cut(ids, length, math.ceil(positions / (length - 1)))
    step = max(1, LOGITS_AT_ONCE // (length * len(model.header.metadata["tokenizer.ggml.tokens"])))
    kl, same = list[Any](), list[Any]()
    for start in range(0, len(passages), step):
        group = Passages(passages[start : start + step], bos, 0)
        for expected, actual in zip(source(group), own(group), strict=True):
            width = min(expected.shape[-1], actual.shape[-1])  # either may have padding rows
            p, q = expected[:, :width], actual[:, :width]
            kl.append(kl_divergence(p, q, dtype=np.float32))
            same.append(p.argmax(-1) == q.argmax(-1))
        engine.runtime.reporter.progress("Measuring the quality", len(kl), len(passages), "passages")
    return Scores(np.array(kl, np.float64), np.array(same))


def _cut(ids: list[int], length: int, count: int) -> list[list[int]]:
    """Return evenly spaced passages. They overlap only if the tokenizer makes too few tokens of the text."""
    ids = list(islice(cycle(ids), max(length, len(ids))))
    return [ids[(start := i * (len(ids) - length) // max(1, count - 1)) : start + length] for i in range(count)]


def _run(engine: ProbeEngine, model: GgufModel, passages: Passages) -> Logits:
    evaluation, _ = engine.run(model.first, passages)
    if not evaluation.scores:
        raise ConversionError(f"llama.cpp failed while the quality was measured: {evaluation.failure}", evaluation.log)
    return evaluation.scores


def _required(result: list[Any] | Check) -> list[Any]:
    if isinstance(result, Check):
        raise ConversionError(f"The quality can't be measured. {result.reason}")
    return result


def _compare_continuations(
    engine: ProbeEngine, model: GgufModel, reference: Reference, prompts: Passages
) -> dict[str, float]:
    """A file's greedy continuation equals the source's just if it prefers each of that one's tokens in turn."""
    source, start = reference.original, len(prompts.tokens[0])
    assert source
    if start < CONTINUED:  # the context is too short
        return {}

    def continue_in_source() -> list[list[int]]:
        source.context.reporter.step("Continuing some texts in transformers")
        return _required(source.run(reference_jobs.continue_greedily, prompts.inputs, CONTINUED))

    with source.results_folder() as folder:
        texts = shared_result(folder, prompts.inputs, continue_in_source)
    logits = _run(engine, model, Passages(texts, None, start - 1))
    equal = sum(logits.of(i).argmax(-1).tolist() == text[start:] for i, text in enumerate(texts))
    return {"continuations": len(texts), "equal_continuations": equal}
