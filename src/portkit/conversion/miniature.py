"""The stage that tries the architecture before the weights: a miniature with random ones, in both engines."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from portkit.checkpoint import narrow
from portkit.checkpoint.quantization import without_quantization
from portkit.conversion.workbench import NoVerdict, Workbench
from portkit.findings import FAILED, LIMITED, NOT_RUN, PASSED, Verdict
from portkit.intake.port import wrapper_files
from portkit.system.fingerprint import fingerprint
from portkit.system.storage import cache_dir
from portkit.system.workspace import write_atomically
from portkit.upstream import quirks
from portkit.verification.agreement import TOKENS, Agreement
from portkit.verification.standards import Outline

SECONDS_TO_EXPLAIN = 45
COVERED = "The atlas has tried each of its settings on a miniature, and llama.cpp and transformers agreed."


def verdict(bench: Workbench) -> Verdict:
    """Return the miniature check's result, from the cache if its fingerprint is the same."""
    memo = cache_dir("miniatures") / key(bench)
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(memo.read_text()))
    try:
        found = Verdict(PASSED, COVERED) if _is_covered(bench) else _judge(bench)
    except NoVerdict as error:
        return Verdict(NOT_RUN, str(error))
    with suppress(OSError):
        write_atomically(memo, json.dumps(asdict(found)))
    return found


def key(bench: Workbench) -> str:
    """Return the fingerprint under which a miniature's result is cached."""
    options = bench.options
    choices = (sorted(options.without), options.trust_remote_code, wrapper_files(options.wrapper))
    return fingerprint(bench.checkpoint.config, choices, bench.runtime.commit, bench.runtime.binaries)


def _is_covered(bench: Workbench) -> bool:
    as_surveyed = not bench.options.without and not bench.options.wrapper and bench.runtime.commit is not None
    return as_surveyed and bool(bench.job("portkit.verification.known:is_covered", bench.checkpoint.config, bench.tree))


def _judge(bench: Workbench) -> Verdict:
    bench.runtime.reporter.step("Trying a miniature of it in llama.cpp and transformers (once)")
    floats = without_quantization(bench.checkpoint.config)
    outline: Outline = bench.job("portkit.verification.reference:outline", floats, Path(), False)
    if outline.no_reference:
        raise NoVerdict(outline.no_reference)
    real, conceded = quirks.without_small_difference(floats)
    config, faithful = narrow.miniatures(real, bench.checkpoint)
    found, fewer_experts = None, config != faithful
    if (window := outline.settings.window or 0) > TOKENS // 2:
        with suppress(NoVerdict):
            found = bench.attempt(shortened := narrow.with_short_window(config, window))
        # Some windows are fixed in the runtime, and one that it ignores is dealt with by the context's length.
        config, found = (shortened, found) if found and found.window == narrow.WINDOW else (config, None)
    found = bench.confirmed(found or bench.attempt(config), config)
    if found.result == FAILED and fewer_experts:
        with suppress(NoVerdict):  # the runtime may go by their number
            found = min(found, bench.attempt(faithful), key=Agreement.rank)
    figure = f"On a miniature with random weights, llama.cpp differs from transformers by {found.figure}."
    if found.result != PASSED:
        bench.runtime.reporter.step("Looking for the setting that llama.cpp doesn't follow")
        return Verdict(found.result, f"{figure} {_cause(bench, config)}")
    if conceded:
        return Verdict(LIMITED, f"llama.cpp doesn't follow the setting {conceded}. Apart from that: {figure}")
    return Verdict(PASSED, figure)


def _cause(bench: Workbench, config: dict[str, Any]) -> str:
    deadline = time.monotonic() + SECONDS_TO_EXPLAIN
    for setting, changed in bench.job("portkit.reference.miniature:alternatives", config):
        if time.monotonic() > deadline:
            return "No setting that there was time to try explains it."
        with suppress(NoVerdict):
            if bench.attempt(changed).result == PASSED:
                return f"llama.cpp doesn't follow the setting {setting}: without it they agree."
    return f"No setting explains it alone, so llama.cpp's {bench.checkpoint.architecture} may itself differ."
