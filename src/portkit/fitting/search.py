"""Searches for the best file under a `--fit` size.

It writes and scores a plan from each of two loss estimates, and some of llama.cpp's own mixes, and keeps the best.
"""

import math
import re
import shutil
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checkpoint import kind as kinds
from portkit.checkpoint.quantization import decoded
from portkit.checkpoint.read import with_weights
from portkit.checkpoint.source import open_source
from portkit.checks import Findings
from portkit.conversion import lossless, write
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.errors import ConversionError, InputError, PortkitError
from portkit.fitting.calibration import Calibration
from portkit.fitting.candidates import Candidates, Types
from portkit.fitting.scoring import Scorer
from portkit.gguf_file.types import tensor_type
from portkit.quantization.budget import Option, choose_types_within_budget
from portkit.quantization.plan import FitPlan, TriedPlan
from portkit.runtime.build import ggml_library
from portkit.system import worker
from portkit.system.machine import require_disk
from portkit.system.worker import Worker
from portkit.upstream import quirks

if TYPE_CHECKING:
    from portkit.fitting import losses
    from portkit.reference import sensitivity
else:
    losses = worker.module("portkit.fitting.losses")
    sensitivity = worker.module("portkit.reference.sensitivity")

Losses = dict[str, dict[str, float]]  # the estimated KL, by tensor and type
MIXES_RUN = 2
WORST = 10  # the cap on a trial's KL, also used for one that doesn't run
BANDS = 3  # ranges of layers; each kind of matrix is tried separately in each range


def require_fittable(context: ConversionContext, calibration: Calibration) -> None:
    if (kind := kinds.kind_of(context.checkpoint, calibration.model.tensors)) != kinds.GENERATION:
        raise InputError(
            f"--fit supports only text-generation models, and this model's kind is {kind}. Give --outtype instead."
        )
    calibration.runtime.engine(calibration.folder).probe()  # the trial runs need it


class Search:
    """The --fit search for one source. Its measurements are made once, and reused for every size."""

    def __init__(self, context: ConversionContext, calibration: Calibration, candidates: Candidates) -> None:
        self.context, self.calibration, self.candidates = context, calibration, candidates
        self.reporter = context.reporter

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.of(self.calibration)

    @cached_property
    def estimates(self) -> dict[str, Losses]:
        """The estimated KL of each tensor in each type, by each method: gradients and trial runs."""
        candidates, curvatures = self.candidates, self._curvatures()
        measured = self._worker("Trying each type on each tensor", len(candidates.lossy), "tensors").run(
            losses.measure,
            self.calibration.model,
            candidates.lossy,
            curvatures,
            candidates.importances,
            ggml_library(candidates.programs),
        )
        shares, fisher_loss = (
            {name: {kind: pair[i] for kind, pair in each.items()} for name, each in measured.items()} for i in (0, 1)
        )
        by_gradients = {"gradients": fisher_loss} if curvatures else {}
        return by_gradients | {"runs": self._estimate_by_runs(shares, fisher_loss if curvatures else shares)}

    def _worker(self, label: str, total: int, unit: str) -> Worker:
        """Announce a step, and return a worker whose jobs report their progress in it."""
        self.reporter.step(label)
        return self.context.worker(lambda _, done: self.reporter.progress(label, done, total, unit))

    def _curvatures(self) -> dict[str, Any]:
        """Return the Fisher row and column sums by GGUF tensor name, or {} if transformers can't compute them."""
        from portkit.fitting import fisher_sums

        checkpoint, options = self.context.checkpoint, self.context.options
        folder = self.calibration.folder / "curvatures"
        passages = self.scorer.for_gradients
        try:
            require_disk(folder.parent, 2 * self.candidates.weights)
            self._worker("Measuring gradients", len(passages), "passages").run(
                sensitivity.save_curvatures, checkpoint, passages, folder, options.trust_remote_code
            )
            twin = with_weights(replace(decoded(checkpoint), source=open_source(folder), derived=False), Findings())
            sums = lossless.consume(
                replace(write.with_separate_findings(self.context), checkpoint=twin),
                "bf16",
                options.pre_tokenizer,
                fisher_sums.of_model,
            )
        except PortkitError as error:
            self.context.findings.warn(f"--fit uses only trial runs, which choose types less well. {error}")
            return {}
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return {name: each for name, each in sums.items() if name in self.candidates.lossy}

    def _estimate_by_runs(self, shares: Losses, unscaled: Losses) -> Losses:
        """Quantize each group of tensors coarsely in turn, and scale its losses to sum to the KL that this adds."""
        groups, layers = defaultdict(list), max(1, self.calibration.model.header.layers)
        for name in shares:
            layer = int(match[1]) if (match := re.search(r"blk\.(\d+)\.", name)) else 0
            groups[quirks.matrix_kind(name), min(layer * BANDS // layers, BANDS - 1)].append(name)
        fine, coarse = (
            {name: min(each, key=lambda kind: abs(tensor_type(kind).bits - bits)) for name, each in shares.items()}
            for bits in (8.5, 4.5)
        )
        floor, scaled = min(self._kl(fine, quick=True), WORST), Losses()
        for done, names in enumerate(groups.values(), 1):
            group_kl = self._kl(fine | {name: coarse[name] for name in names}, quick=True)
            expected = sum(unscaled[name][coarse[name]] for name in names)
            group_kl = min(group_kl, WORST)
            factor = max(group_kl - floor, floor / 4 / len(groups)) / max(expected, 1e-30)
            scaled |= {name: {kind: factor * loss for kind, loss in unscaled[name].items()} for name in names}
            self.reporter.progress("Coarsening each group of tensors", done, len(groups), "groups")
        return scaled

    def _kl(self, types: Types, quick: bool) -> float:
        with tempfile.TemporaryDirectory(dir=self.calibration.folder) as folder:
            return self.scorer.kl(
                self._write(
                    Artifact("q8_0", Path(folder, "trial.gguf"), Path(folder)), FitPlan(mix="q8_0", types=types), True
                ),
                quick,
            )

    def _write(self, artifact: Artifact, plan: FitPlan, quietly: bool = False) -> Artifact:
        return write.write(
            write.with_separate_findings(self.context) if quietly else self.context, replace(artifact, plan=plan)
        )

    def plans(self, limit: int) -> dict[str, FitPlan]:
        candidates, first = self.candidates, next(iter(self.estimates.values()))

        def loss(types: Types) -> float:
            return sum(first[name].get(kind, 0) for name, kind in types.items() if name in first)

        mixes = {mix: types for mix, types in candidates.mixes.items() if candidates.size(types) <= limit}
        ranked = sorted(mixes, key=lambda mix: loss(mixes[mix]))
        # Also try the largest mix that fits, whatever its estimated loss.
        ranked[MIXES_RUN:] = sorted(mixes, key=lambda mix: candidates.size(mixes[mix]))[-1:]
        plans = {mix.upper(): FitPlan(mix=mix, types=mixes[mix]) for mix in ranked}
        for label, estimate in self.estimates.items():
            options = {
                name: [Option(kind, size, estimate.get(name, {}).get(kind, 0)) for kind, size in sizes.items()]
                for name, sizes in candidates.choices.items()
            }
            types = {
                name: option.type
                for name, option in choose_types_within_budget(options, limit - candidates.fixed).items()
            }
            if all(types != plan.types for plan in plans.values()):
                plans[f"by {label}"] = FitPlan(mix=candidates.nearest(candidates.size(types)), types=types)
        return plans

    def best(self, artifact: Artifact) -> Artifact:
        winner, tried, limit = artifact, list[TriedPlan](), self.candidates.limit(artifact.outtype)
        for label, plan in self.plans(limit).items():
            self.reporter.step(f"Writing and running the plan {label}")
            with tempfile.TemporaryDirectory(dir=artifact.folder) as folder:
                trial = self._write(replace(artifact, folder=Path(folder)), plan)
                size = sum(each.scan.size for each in trial.shards)
                if size > limit or not math.isfinite(kl := float(f"{self.scorer.kl(trial):.4g}")):
                    continue
                if all(kl < each.kl for each in tried):
                    moved = (
                        replace(each, path=each.path.replace(artifact.folder / each.path.name)) for each in trial.shards
                    )
                    winner = replace(trial, folder=artifact.folder, shards=tuple(moved))
                tried.append(TriedPlan(name=label, size=size, kl=kl))
        if not winner.plan:
            raise ConversionError(f"No file of at most {limit:,} bytes gives finite logits. Give --fit a larger size.")
        return replace(winner, plan=winner.plan.model_copy(update={"tried": sorted(tried, key=lambda each: each.kl)}))
