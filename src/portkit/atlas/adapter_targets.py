"""Runs a LoRA adapter on a miniature of its base, to find which matrices llama.cpp adapts, and whether as peft does."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.atlas.agreement import RIGHT
from portkit.atlas.miniature_check import MINIATURES, cache_key, probing_runtime
from portkit.atlas.workbench import NoVerdict, Workbench, with_stand_in_tokenizer
from portkit.checkpoint import own_code, shrink
from portkit.checks import NOT_RUN, Check
from portkit.conversion.context import ConversionContext
from portkit.runtime.binaries import Runtime
from portkit.runtime.engine import Unsupported
from portkit.system import worker
from portkit.system.workspace import workspace
from portkit.upstream import quirks

if TYPE_CHECKING:
    from portkit.atlas import miniature_run
    from portkit.verification import reference_jobs
else:
    reference_jobs = worker.module("portkit.verification.reference_jobs")
    miniature_run = worker.module("portkit.atlas.miniature_run")


def adapted_matrices(context: ConversionContext) -> dict[str, bool]:
    """Return whether llama.cpp applies an adapter to each kind of matrix, or {} if that can't be tested."""
    if {"miniature", "targets"}.intersection(context.options.skip_checks):
        return {}
    context = replace(context, checkpoint=(base := replace(context.checkpoint, adapter=None)))
    with suppress(Unsupported, NoVerdict), workspace() as scratch:
        bench = Workbench(context, probing_runtime(context))
        if isinstance(cached := MINIATURES.get(key := f"{cache_key(bench)}.targets"), dict):
            return cached
        context.reporter.step("Asking llama.cpp which tensors it adapts, on a miniature of the base (once)")
        config = shrink.miniatures(base.config, base)[0]
        MINIATURES.put(key, adapted := bench.run(miniature_run.adapted_matrices, config, bench.portable(), scratch))
        return adapted
    return {}


def check_on_miniature(context: ConversionContext, runtime: Runtime) -> Check:
    """Convert a random adapter with the same config and targets, and compare llama.cpp with peft on a miniature."""
    adapter, base = context.checkpoint.adapter, replace(context.checkpoint, adapter=None)
    context.reporter.step("Trying such an adapter on a miniature of the base, in llama.cpp and peft")
    config = shrink.miniatures(quirks.without_small_difference(base.config)[0], base)[0]
    try:
        if own_code.needs_trust(base):
            raise NoVerdict("The base is defined by its own code, which needs its weights and --trust-remote-code.")
        with workspace() as scratch:
            base = with_stand_in_tokenizer(base, base.settings.get("vocab_size") or 0, scratch)
            bench = Workbench(replace(context, checkpoint=base), runtime, adapter=adapter)
            if reason := bench.run(reference_jobs.source_facts, config, Path(), False).no_reference:
                raise NoVerdict(reason)
            outcome = bench.confirmed(bench.attempt(config), config)
    except (NoVerdict, Unsupported) as error:
        return Check("logits", NOT_RUN, detail=f"{error} Give --base a folder with the weights and the tokenizer.")
    detail = "A random adapter with the same config and targets was converted, and run on a miniature of the base."
    return Check("logits", outcome.result, outcome.figure, f"mean KL {RIGHT:g}", detail)
