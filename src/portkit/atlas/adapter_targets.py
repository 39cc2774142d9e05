"""Finds which matrices llama.cpp applies a LoRA adapter to, by running a miniature of the adapter's base model."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from portkit.atlas.miniature_check import MINIATURES, cache_key, probing_runtime
from portkit.atlas.workbench import NoVerdict, Workbench
from portkit.checkpoint import shrink
from portkit.conversion.context import ConversionContext
from portkit.runtime.engine import Unsupported
from portkit.system import worker
from portkit.system.workspace import workspace

if TYPE_CHECKING:
    from portkit.atlas import miniature_run
else:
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
