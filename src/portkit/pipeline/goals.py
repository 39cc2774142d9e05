"""Chooses each tensor's type for `--fit`, `--fit-memory` and `--fit-kl`."""

import math
from collections.abc import Callable
from dataclasses import replace

from portkit.checkpoint.model import OTHER_TOWERS
from portkit.conversion.artifact import Artifact, link_shards
from portkit.conversion.context import ConversionContext
from portkit.conversion.outtypes import is_size, memory_size
from portkit.errors import ConversionError, InputError, format_size
from portkit.fitting.candidates import Candidates
from portkit.fitting.search import Search
from portkit.gguf_file.model import GgufModel
from portkit.inference.memory import Memory, planned_memory
from portkit.quantization.plan import TriedPlan
from portkit.runtime import planner
from portkit.runtime.binaries import open_runtime
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.system.workspace import workspace
from portkit.verification import quality
from portkit.verification.reference import from_source
from portkit.verification.run_checks import paged_if_large

ATTEMPTS = 5
AIM, CLOSE_ENOUGH = 0.95, 0.8  # shares of --fit-kl
FIRST_BITS = 5.5  # per weight, to try first if there are no gradients to estimate the KL with
Write = Callable[[ConversionContext, Artifact], Artifact]


def require_reachable(context: ConversionContext, candidates: Candidates, output: Artifact) -> None:
    """Refuse an impossible size before any long measurement."""
    if is_size(output.outtype):
        candidates.limit(output.outtype)
    elif context.options.fit_memory is not None:
        _room_for_weights(context, candidates, output, _memory(context, candidates, QuantizeSettings("q8_0")))


def with_plan(context: ConversionContext, search: Search, output: Artifact, write: Write) -> Artifact:
    """Return the output with the types that meet its goal. `write` writes a file, to measure its KL."""
    if is_size(size := output.outtype):
        return replace(output, plan=search.best(size), size_limit=search.candidates.limit(size))
    if context.options.fit_kl is None:
        return _within_memory(context, search, output)
    with workspace(output.folder) as shared:
        return _within_kl(replace(context, shared=shared), search, output, write, context.options.fit_kl)


def _memory(context: ConversionContext, candidates: Candidates, settings: QuantizeSettings) -> Memory:
    with workspace() as folder:
        headers = planner.plan(candidates.calibration.programs, candidates.calibration.layout.headers, settings, folder)
    return planned_memory(open_runtime(context.options.runtime, context.reporter), headers, context.options.context)


def _room_for_weights(context: ConversionContext, candidates: Candidates, output: Artifact, memory: Memory) -> int:
    tower = sum(2 * info.count for name, info in context.checkpoint.tensors.items() if OTHER_TOWERS.search(name))
    others = memory.cache + memory.compute + tower * output.has_projector
    if (room := memory_size(str(context.options.fit_memory), "--fit-memory") - others) < candidates.smallest:
        raise InputError(
            f"No file of this model runs in {context.options.fit_memory} with a context of {memory.context:,} tokens. "
            f"The KV cache and the buffers take {format_size(others)}, and the smallest weights "
            f"{format_size(candidates.smallest)}. Give a smaller --context, or more memory."
        )
    return room


def _within_memory(context: ConversionContext, search: Search, output: Artifact) -> Artifact:
    """llama.cpp may hold a tensor twice, depending on its type, so a plan may have to be made again with less room."""
    candidates, flags = search.candidates, context.options.type_flags
    limit = _room_for_weights(context, candidates, output, _memory(context, candidates, QuantizeSettings("q8_0")))
    while limit >= candidates.smallest:
        plan = search.best(str(limit))
        imatrix = candidates.calibration.scratch / "imatrix.copy"
        memory = _memory(context, candidates, QuantizeSettings(plan.mix, imatrix, flags, plan.types))
        if (excess := memory.weights - _room_for_weights(context, candidates, output, memory)) <= 0:
            return replace(output, plan=plan, memory=memory.total)
        limit = min(limit, candidates.size(plan.types)) - excess
    raise InputError(f"No file of this model runs in {context.options.fit_memory}. Give a smaller --context, or more.")


def _within_kl(context: ConversionContext, search: Search, output: Artifact, write: Write, goal: float) -> Artifact:
    """Scale the estimate by the KL that half of the quality text gives. The other half only accepts or rejects."""
    candidates, margin, tried = search.candidates, AIM, list[tuple[Artifact, float]]()
    first_size = max(candidates.smallest, int(FIRST_BITS * candidates.weights / 8))
    plan = search.smallest_within(margin * goal) if search.fisher_sums else search.estimated_best(first_size)
    while len(tried) < ATTEMPTS and plan not in [each.plan for each, _ in tried]:
        context.reporter.step(f"Trying a file of {format_size(candidates.size(plan.types))}")
        scores = _score(context, replace(output, plan=plan), write)
        used, unused = (max(1e-12, float(scores.kl[start::2].mean())) for start in (0, 1))
        worst = max(used, unused) if math.isfinite(used + unused) else math.inf
        tried.append((replace(output, plan=plan, quality=scores.figures), worst))
        if CLOSE_ENOUGH * goal <= worst <= goal:
            break
        margin *= CLOSE_ENOUGH if used <= goal < unused else 1
        step = margin * goal / used if math.isfinite(worst) else 0.1
        is_last_chance = len(tried) == ATTEMPTS - 1 and all(kl > goal for _, kl in tried)
        plan = search.smallest_within(search.loss(plan) * step * (0.5 if is_last_chance else 1))
    return _smallest_that_passed(candidates, tried, goal)


def _smallest_that_passed(candidates: Candidates, tried: list[tuple[Artifact, float]], goal: float) -> Artifact:
    def size(artifact: Artifact) -> int:
        return candidates.size(artifact.plan.types if artifact.plan else {})

    best, worst_kl = min(tried, key=lambda each: (each[1] > goal, each[1] if each[1] > goal else size(each[0])))
    if worst_kl > goal or not best.plan:
        raise ConversionError(
            f"No file came within a mean KL of {goal:g}. The best had {worst_kl:.2g}. Raise --fit-kl."
        )
    records = [
        TriedPlan(name=f"try {number}", size=size(each), kl=float(f"{each.quality['mean_kl']:.4g}"))
        for number, (each, kl) in sorted(enumerate(tried, 1), key=lambda each: each[1][0] is not best)
        if math.isfinite(kl)
    ]
    return replace(best, plan=best.plan.model_copy(update={"tried": records}))


def _score(context: ConversionContext, artifact: Artifact, write: Write) -> quality.Scores:
    runtime = open_runtime(context.options.runtime, context.reporter)
    with workspace(artifact.folder) as folder, workspace() as scratch:
        shards = write(context.with_options(verify=False), replace(artifact, folder=folder)).shards
        model, engine = GgufModel.read(link_shards(shards, folder)), runtime.engine(scratch)
        if source := context.checkpoint.gguf:
            expected = quality.in_llama_cpp(paged_if_large(engine, source).probe(), source, context.shared)
        else:
            expected = quality.in_transformers(from_source(context))
        return quality.score(paged_if_large(engine, model).probe(), model, expected)
