"""The stage that tries the architecture before the weights: a miniature with random ones, in both engines."""

import hashlib
import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from portkit.checkpoint import narrow
from portkit.conversion.workbench import RIGHT, TOKENS, NoVerdict, Result, Workbench
from portkit.findings import FAILED, LIMITED, NOT_RUN, PASSED, Verdict
from portkit.system.machine import cache_dir, library_versions
from portkit.system.workspace import write_atomically
from portkit.upstream import quirks
from portkit.verification.standards import Outline

SECONDS_TO_EXPLAIN = 45
CODE = ("patches/*.py", "*/miniature.py", "*/workbench.py", "*/narrow.py", "*/quirks.py")  # on which a verdict depends


def verdict(bench: Workbench) -> Verdict:
    """It is remembered for as long as the config, the patches and the libraries stay the same."""
    memo = cache_dir("miniatures") / _key(bench)
    with suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(memo.read_text()))
    bench.runtime.reporter.step("Trying a miniature of it in llama.cpp and transformers (once)")
    try:
        found = _judge(bench)
    except NoVerdict as error:
        return Verdict(NOT_RUN, str(error))
    with suppress(OSError):
        write_atomically(memo, json.dumps(asdict(found)))
    return found


def _key(bench: Workbench) -> str:
    options, package = bench.options, Path(__file__).parents[1]
    code = [path for pattern in CODE for path in sorted(package.glob(pattern))] + [*filter(None, [options.wrapper])]
    facts = (bench.checkpoint.config, sorted(options.without), str(bench.runtime.folder), library_versions())
    return hashlib.sha256(b"".join([json.dumps(facts).encode(), *map(Path.read_bytes, code)])).hexdigest()


def _judge(bench: Workbench) -> Verdict:
    outline = bench.outline(bench.checkpoint.config)
    if outline.no_reference:
        raise NoVerdict(outline.no_reference)
    real, conceded = quirks.without_small_difference(bench.checkpoint.config)
    config, faithful = narrow.miniatures(real, bench.checkpoint)
    result = None
    if (window := outline.settings.window or 0) > TOKENS // 2:
        with suppress(NoVerdict):
            result = bench.attempt(shortened := narrow.with_short_window(config, window), outline)
        # Some windows are fixed in the runtime, and one that it ignores is dealt with by the context's length.
        config, result = (shortened, result) if result and result.window == narrow.WINDOW else (config, None)
    result = bench.confirmed(result or bench.attempt(config, outline), config, outline)
    if result.result == FAILED and narrow.miniatures(real, bench.checkpoint)[0] != faithful:
        with suppress(NoVerdict):  # the runtime may go by the number of experts
            result = min(result, bench.attempt(faithful, outline), key=Result.rank)
    far = f", and {result.far:.1e} at far positions" if result.far > max(result.near, RIGHT) else ""
    figure = f"On a miniature with random weights, llama.cpp is at mean KL {result.near:.1e} from transformers{far}."
    if result.result != PASSED:
        bench.runtime.reporter.step("Looking for the setting that llama.cpp doesn't follow")
        return Verdict(result.result, f"{figure} {_cause(bench, config, outline)}")
    if conceded:
        return Verdict(LIMITED, f"llama.cpp doesn't follow the setting {conceded}. Apart from that: {figure}")
    return Verdict(PASSED, figure)


def _cause(bench: Workbench, config: dict[str, Any], outline: Outline) -> str:
    deadline = time.monotonic() + SECONDS_TO_EXPLAIN
    for setting, changed in bench.job("portkit.reference.miniature:alternatives", config):
        if time.monotonic() > deadline:
            return "No setting that there was time to try explains it."
        with suppress(NoVerdict):
            if bench.attempt(changed, outline).result == PASSED:
                return f"llama.cpp doesn't follow the setting {setting}: without it they agree."
    return f"No setting explains it alone, so llama.cpp's {bench.checkpoint.architecture} may itself differ."
