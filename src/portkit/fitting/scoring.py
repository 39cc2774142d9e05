"""Scores a `--fit` candidate by its KL divergence from the lossless model, on passages of the calibration text."""

import math
from dataclasses import dataclass, replace

from portkit.conversion.artifact import Artifact, link_shards
from portkit.errors import ConversionError
from portkit.fitting.calibration import Calibration, too_short
from portkit.runtime.engine import Logits, Passages
from portkit.system.workspace import workspace

LENGTH, UNSCORED = 192, 8  # tokens in a passage, and how many at its start aren't scored
SCORED_PASSAGES, QUICK_PASSAGES, GRADIENT_PASSAGES = 12, 3, 24


def _pick_evenly(items: list[list[int]], count: int) -> list[list[int]]:
    return [items[(2 * i + 1) * len(items) // (2 * min(count, len(items)))] for i in range(min(count, len(items)))]


def _mean_kl(logits: Logits, lossless: Logits) -> float:
    """Return the mean KL over the passages that both have. Row by row in float32 is several times faster."""
    from portkit.runtime.metrics import each_passage, kl_divergence

    pairs = zip(each_passage(lossless), each_passage(logits), strict=False)
    kls = [float(kl_divergence(*rows, clip=80, dtype="f4")) for pair in pairs for rows in zip(*pair, strict=True)]
    return sum(kls) / len(kls)


@dataclass(frozen=True)
class Scorer:
    calibration: Calibration
    lossless: Logits
    for_gradients: list[list[int]]  # passages other than the scored ones, if the text is long enough

    @classmethod
    def of(cls, calibration: Calibration) -> "Scorer":
        calibration.runtime.reporter.step("Running the lossless model")
        probe, length = calibration.runtime.engine(calibration.folder).probe(), min(LENGTH, calibration.context)
        specials, (ids,) = probe.tokenize(calibration.model.first, [calibration.text])
        if len(ids) < 2 * calibration.context - 1:
            raise too_short(len(ids), calibration.context)
        passages = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
        scored = _pick_evenly(passages, min(SCORED_PASSAGES, len(passages) // 2))
        others = _pick_evenly([each for each in passages if each not in scored] or passages, GRADIENT_PASSAGES)
        scored = scored[1::4] + scored[3::4] + scored[::2]  # so that a quick run's few are spread out too
        evaluation, _ = probe.run(calibration.model.first, Passages(scored, specials.bos, UNSCORED), exact=False)
        if not evaluation.scores:
            raise ConversionError(f"The lossless model doesn't run: {evaluation.failure}", evaluation.log)
        return cls(calibration, evaluation.scores, Passages(others, specials.bos, 0).inputs)

    def kl(self, candidate: Artifact, quick: bool = False) -> float:
        """Return the candidate's mean KL from the lossless model, or infinity if it doesn't run."""
        passages = self.lossless.passages
        with workspace(self.calibration.folder) as scratch:
            passages = replace(passages, tokens=passages.tokens[:QUICK_PASSAGES]) if quick else passages
            probe = self.calibration.runtime.engine(scratch).probe()
            scores = probe.run(link_shards(candidate.shards, scratch), passages, exact=False)[0].scores
            kl = _mean_kl(scores, self.lossless) if scores else math.inf
        return kl if kl >= 0 else 0 if kl < 0 else math.inf
