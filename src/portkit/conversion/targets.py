"""Asks the runtime, on a miniature of an adapter's base, which of its matrices the graph lets an adapter change."""

import json
from contextlib import suppress
from dataclasses import replace

from portkit.checkpoint import narrow
from portkit.conversion import miniature
from portkit.conversion.guards import runtime_for
from portkit.conversion.reading import Reading
from portkit.conversion.workbench import NoVerdict, Workbench
from portkit.system.storage import cache_dir
from portkit.system.workspace import workspace, write_atomically


def ask(bench: Workbench) -> dict[str, bool]:
    """By the matrix's name without its layer."""
    config = narrow.miniatures(bench.checkpoint.config, bench.checkpoint)[0]
    with workspace() as scratch:
        found: dict[str, bool] = bench.job("portkit.conversion.attempt:adapted", config, bench.portable(), scratch)
    return found


def adapted(reading: Reading) -> dict[str, bool]:
    """Empty if the runtime can't be asked. The answer is remembered as a miniature's verdict is."""
    base, options = replace(reading.checkpoint, adapter=None), reading.options
    skipped = {"miniature", "targets"}.intersection(options.skip_checks)
    if skipped or isinstance(runtime := runtime_for(base, options, reading.reporter), str):
        return {}
    bench = Workbench(base, options, runtime, reading.tree)
    memo = cache_dir("miniatures") / f"{miniature.key(bench)}.targets"
    with suppress(OSError, ValueError):
        return dict(json.loads(memo.read_text()))
    reading.reporter.step("Asking llama.cpp which tensors it adapts, on a miniature of the base (once)")
    try:
        found = ask(bench)
    except NoVerdict:
        return {}
    with suppress(OSError):
        write_atomically(memo, json.dumps(found))
    return found
