"""Chooses each tensor's type for a `--fit` size.

It estimates the KL that each type adds in each tensor, and spends the bytes where they save the most. That plan then
competes with llama.cpp's own mixes, on passages that the estimate didn't see.
"""

import math
import statistics
from bisect import bisect_left
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion import lossless
from portkit.conversion.context import ConversionContext
from portkit.errors import ConversionError, InputError
from portkit.fitting.calibration import Calibration, calibration_worker
from portkit.fitting.candidates import Candidates, Types
from portkit.fitting.layout import HEADS
from portkit.gguf_file.types import tensor_type
from portkit.quantization.budget import Option, choose_types_within_budget
from portkit.quantization.plan import FitPlan, TriedPlan
from portkit.system import worker
from portkit.system.fingerprint import hash_inputs
from portkit.system.resuming import remembered

if TYPE_CHECKING:
    from portkit.fitting import fisher, losses, trials
else:
    fisher = worker.module("portkit.fitting.fisher")
    losses = worker.module("portkit.fitting.losses")
    trials = worker.module("portkit.fitting.trials")

FITTED = "by gradients"
GPTQ_SHARE = 0.65  # about what is left of a tensor's loss once GPTQ has rounded it


class Search:
    """The --fit search for one source. Its estimates are made once, and reused for every size."""

    def __init__(self, context: ConversionContext, calibration: Calibration) -> None:
        self.context, self.calibration = context, calibration

    @cached_property
    def candidates(self) -> Candidates:
        return Candidates.of(self.context, self.calibration)

    @cached_property
    def fisher_sums(self) -> Path | None:
        """The file with the Fisher information, or None if transformers can't compute it."""
        if not (reason := self.calibration.no_reference):
            try:
                measurer = calibration_worker(self.context, "Measuring gradients")
                return measurer.run(fisher.measure, self.calibration.inputs, self.calibration.schedule.for_gradients)
            except InputError as error:
                reason = str(error)
        self.context.findings.warn(f"--fit has no gradients, so it only widens the largest mix that fits. {reason}")
        return None

    @cached_property
    def estimates(self) -> dict[str, dict[str, float]]:
        """The KL of each tensor in each type. A tensor without gradients is taken to be as sensitive as most."""
        context, candidates = self.context, self.candidates
        measure = worker.bound(losses.measure, candidates.lossy, self.fisher_sums, candidates.encoding({}))
        arguments = (lossless_type(context.checkpoint), context.options.pre_tokenizer, measure, "Trying each type")
        path = self.calibration.inputs.folder / f"errors-{hash_inputs(candidates.lossy)[:16]}"
        errors = remembered(path, partial(lossless.consume, context, *arguments))
        ratios = [kl / share for each in errors.values() for share, kl, _ in each.values() if kl and share]
        usual = statistics.median(ratios or [1])

        def loss(name: str, kind: str, share: float, kl: float | None, by_inputs: float) -> float:
            is_gptq = context.options.uses_gptq and tensor_type(kind).takes_gptq and name != HEADS[1]
            return (usual * share if kl is None else kl) * (GPTQ_SHARE if is_gptq else 1) + by_inputs

        return {name: {kind: loss(name, kind, *found) for kind, found in each.items()} for name, each in errors.items()}

    def _loss(self, name: str, kind: str) -> float:
        return self.estimates.get(name, {}).get(kind, 0)

    def _fitted(self, limit: int, floor: Types) -> FitPlan:
        """Return the plan with the least estimated loss, in which no tensor is smaller than in `floor`."""
        candidates, options = self.candidates, {}
        for name, sizes in candidates.choices.items():
            least = {floor[name]: candidates.size_of(name, floor[name])} if floor else {}
            kinds = {kind: size for kind, size in sizes.items() if size > max(least.values(), default=0)} | least
            options[name] = [Option(kind, size, self._loss(name, kind)) for kind, size in kinds.items()]
        chosen = choose_types_within_budget(options, limit - candidates.fixed)
        types = {name: option.type for name, option in chosen.items()}
        return FitPlan(mix=candidates.nearest(candidates.size(types)), types=types)

    def loss(self, plan: FitPlan) -> float:
        """Return a plan's estimated KL. Without gradients, it is only proportional to the KL."""
        return sum(self._loss(*each) for each in plan.types.items())

    def estimated_best(self, limit: int) -> FitPlan:
        """Return the best plan of at most so many bytes by the estimate alone."""
        sizes = {self.candidates.size(types): types for types in self.candidates.mixes.values()}
        largest_mix = max((size for size in sizes if size <= limit), default=0)
        return self._fitted(limit, {} if self.fisher_sums else sizes.get(largest_mix, {}))

    def smallest_within(self, loss: float) -> FitPlan:
        """Return the smallest plan with at most this estimated loss."""
        sizes = range(self.candidates.smallest, self.candidates.largest, max(1, self.candidates.largest // 2**12))
        at = bisect_left(sizes, True, key=lambda size: self.loss(self.estimated_best(size)) <= loss)
        return self.estimated_best(sizes[at] if at < len(sizes) else self.candidates.largest)

    def best(self, size: str) -> FitPlan:
        """Return the best plan for a file of at most this size."""
        candidates, calibration, limit = self.candidates, self.calibration, self.candidates.limit(size)
        mixes = {mix: types for mix, types in candidates.mixes.items() if candidates.size(types) <= limit}
        by_size = sorted(mixes, key=lambda mix: candidates.size(mixes[mix]))
        if not self.fisher_sums:
            return self.estimated_best(limit)
        by_loss = sorted(mixes, key=lambda mix: sum(self._loss(*each) for each in mixes[mix].items()))
        plans = {mix.upper(): FitPlan(mix=mix, types=mixes[mix]) for mix in by_loss[:1] + by_size[-1:]}
        if (fitted := self._fitted(limit, {})).types not in [plan.types for plan in plans.values()]:
            plans[FITTED] = fitted
        encodings, label = [candidates.encoding(plan.types) for plan in plans.values()], f"Trying the plans for {size}"
        judge = calibration_worker(self.context, label)
        run = partial(
            judge.run, trials.measure_kl, calibration.inputs, calibration.schedule.for_trials, encodings, label
        )
        kls = remembered(calibration.inputs.folder / f"kl-{hash_inputs(plans)[:16]}", run)
        tried = [
            TriedPlan(name=name, size=candidates.size(plan.types), kl=float(f"{kl:.4g}"))
            for (name, plan), kl in zip(plans.items(), kls, strict=True)
            if math.isfinite(kl)
        ]
        if not (tried := sorted(tried, key=lambda each: each.kl)):
            raise ConversionError(f"No file of at most {limit:,} bytes gives finite logits. Give --fit a larger size.")
        return plans[tried[0].name].model_copy(update={"tried": tried})
