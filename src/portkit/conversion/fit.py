"""The search behind `--fit`: plans by two estimates, and llama.cpp's own mixes, are written and run. The best stays."""

import math
import re
import shutil
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checkpoint import kind as kinds
from portkit.checkpoint.quantization import decoded
from portkit.checkpoint.read import with_weights
from portkit.checkpoint.source import open_source
from portkit.conversion import lossless, quantize, write
from portkit.conversion.artifact import Artifact
from portkit.conversion.calibration import Calibration
from portkit.conversion.judge import Judge
from portkit.conversion.menu import Menu, Types
from portkit.conversion.reading import Reading
from portkit.errors import ConversionError, InputError, PortkitError
from portkit.events import SILENT
from portkit.findings import Findings
from portkit.fitting.budget import Option, spend
from portkit.fitting.plan import Plan, Tried
from portkit.gguf_file.types import bits
from portkit.system.machine import require_disk
from portkit.upstream import quirks
from portkit.upstream.build import PROBE, ggml_library

Losses = dict[str, dict[str, float]]  # the estimated KL, by tensor and type
MIXES_RUN = 2
WORST = 10  # stands for the KL of a trial that doesn't run
BANDS = 3  # of layers, in each of which a kind of matrix is tried by itself


def require_fittable(reading: Reading, calibration: Calibration) -> None:
    if (sort := kinds.kind_of(reading.checkpoint, calibration.model.tensors)) != kinds.GENERATION:
        raise InputError(
            f"--fit goes by the next token, and this is a model of the kind {sort}. Give --outtype instead."
        )
    if not (calibration.runtime.folder / PROBE).exists():
        raise InputError("--fit measures with portkit's own build of the runtime. Leave out --runtime.")


class Search:
    """It is made once for a source, and serves every size."""

    def __init__(self, reading: Reading, calibration: Calibration, menu: Menu) -> None:
        self.reading, self.calibration, self.menu = reading, calibration, menu
        self.reporter, self.judge = reading.reporter, Judge.of(calibration)
        curvatures = self._curvatures()
        job = (calibration.model, menu.lossy, curvatures, menu.importances, ggml_library(menu.programs))
        measured = self._counted(
            "portkit.fitting.losses:measure", job, "Trying each type on each tensor", len(menu.lossy), "tensors"
        )
        shares, bent = (
            {name: {kind: pair[i] for kind, pair in each.items()} for name, each in measured.items()} for i in (0, 1)
        )
        self.estimates = {"gradients": bent} if curvatures else {}
        self.estimates["runs"] = self._by_runs(shares, bent if curvatures else shares)

    def _counted(self, job: str, arguments: tuple[Any, ...], label: str, total: int, unit: str) -> Any:
        self.reporter.step(label)
        return worker.run(
            job,
            *arguments,
            tree=self.reading.tree,
            trust=self.reading.options.trust_remote_code,
            listen=lambda _, done: self.reporter.progress(label, done, total, unit),
        )

    def _curvatures(self) -> dict[str, Any]:
        """By the file's tensors. Empty where transformers can't give them."""
        from portkit.fitting import marginals

        checkpoint, options, folder = (
            self.reading.checkpoint,
            self.reading.options,
            self.calibration.folder / "curvatures",
        )
        passages = self.judge.for_gradients
        try:
            require_disk(folder.parent, 2 * self.menu.weights)
            job = (checkpoint, passages, folder, options.trust_remote_code)
            self._counted(
                "portkit.reference.sensitivity:save_curvatures", job, "Measuring gradients", len(passages), "passages"
            )
            twin = with_weights(replace(decoded(checkpoint), source=open_source(folder), derived=False), Findings())
            shards = lossless.stream(twin, None, options, SILENT, "bf16", options.pre_tokenizer, marginals.of_stream)
        except PortkitError as error:
            self.reading.findings.warn(f"--fit goes by trial runs alone, which choose less well. {error}")
            return {}
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return {name: each for shard in shards for name, each in shard.items() if name in self.menu.lossy}

    def _by_runs(self, shares: Losses, within: Losses) -> Losses:
        """Each group is coarsened by itself, and its tensors' losses are scaled to add up to the KL it causes."""
        groups, layers = defaultdict(list), max(1, self.calibration.model.header.layers)
        for name in shares:
            layer = int(match[1]) if (match := re.search(r"blk\.(\d+)\.", name)) else 0
            groups[quirks.matrix_kind(name), min(layer * BANDS // layers, BANDS - 1)].append(name)
        fine, coarse = (
            {name: min(each, key=lambda kind: abs(bits(kind) - wanted)) for name, each in shares.items()}
            for wanted in (8.5, 4.5)
        )
        floor, found = min(self._kl(fine, quick=True), WORST), Losses()
        for done, names in enumerate(groups.values(), 1):
            caused = self._kl(fine | {name: coarse[name] for name in names}, quick=True)
            expected = sum(within[name][coarse[name]] for name in names)
            caused = min(caused, WORST)
            factor = max(caused - floor, floor / 4 / len(groups)) / max(expected, 1e-30)
            found |= {name: {kind: factor * loss for kind, loss in within[name].items()} for name in names}
            self.reporter.progress("Coarsening each group of tensors", done, len(groups), "groups")
        return found

    def _kl(self, types: Types, quick: bool) -> float:
        with tempfile.TemporaryDirectory(dir=self.calibration.folder) as folder:
            return self.judge.kl(
                self._write(
                    Artifact("q8_0", Path(folder, "trial.gguf"), Path(folder)), Plan(mix="q8_0", types=types), True
                ),
                quick,
            )

    def _write(self, artifact: Artifact, plan: Plan, quietly: bool = False) -> Artifact:
        reading = self.reading
        if quietly:
            reading = replace(reading, findings=Findings(reading.options.skip_checks))
        return quantize.quantize(reading, write.write(reading, replace(artifact, plan=plan)))

    def candidates(self, limit: int) -> dict[str, Plan]:
        menu, first = self.menu, next(iter(self.estimates.values()))

        def loss(types: Types) -> float:
            return sum(first[name].get(kind, 0) for name, kind in types.items() if name in first)

        mixes = {mix: types for mix, types in menu.mixes.items() if menu.size(types) <= limit}
        ranked = sorted(mixes, key=lambda mix: loss(mixes[mix]))
        ranked[MIXES_RUN:] = sorted(mixes, key=lambda mix: menu.size(mixes[mix]))[-1:]  # whatever the estimate says
        plans = {mix.upper(): Plan(mix=mix, types=mixes[mix]) for mix in ranked}
        for label, losses in self.estimates.items():
            options = {
                name: [Option(kind, size, losses.get(name, {}).get(kind, 0)) for kind, size in sizes.items()]
                for name, sizes in menu.choices.items()
            }
            types = {name: option.type for name, option in spend(options, limit - menu.fixed).items()}
            if all(types != plan.types for plan in plans.values()):
                plans[f"by {label}"] = Plan(mix=menu.nearest(menu.size(types)), types=types)
        return plans

    def best(self, artifact: Artifact) -> Artifact:
        kept, tried, limit = artifact, list[Tried](), self.menu.limit(artifact.outtype)
        for label, plan in self.candidates(limit).items():
            self.reporter.step(f"Writing and running the plan {label}")
            with tempfile.TemporaryDirectory(dir=artifact.folder) as folder:
                found = self._write(replace(artifact, folder=Path(folder)), plan)
                size = sum(each.scan.size for each in found.shards)
                if size > limit or not math.isfinite(kl := float(f"{self.judge.kl(found):.4g}")):
                    continue
                if all(kl < each.kl for each in tried):
                    moved = (
                        replace(each, path=each.path.replace(artifact.folder / each.path.name)) for each in found.shards
                    )
                    kept = replace(found, folder=artifact.folder, shards=tuple(moved))
                tried.append(Tried(name=label, size=size, kl=kl))
        if not kept.plan:
            raise ConversionError(f"No file of at most {limit:,} bytes gives finite logits. Give --fit a larger size.")
        return replace(kept, plan=kept.plan.model_copy(update={"tried": sorted(tried, key=lambda each: each.kl)}))
