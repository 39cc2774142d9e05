"""Checks an architecture before converting, by running a tiny random model of it in llama.cpp and transformers."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.atlas.agreement import CANNOT_RUN, SLIGHT, TOKENS, Agreement
from portkit.atlas.workbench import NoVerdict, Workbench
from portkit.checkpoint import shrink
from portkit.checkpoint.quantization import without_quantization
from portkit.checks import FAILED, LIMITED, NOT_RUN, PASSED, Check, Findings
from portkit.conversion.context import ConversionContext
from portkit.conversion.port import wrapper_files
from portkit.conversion.write import dry_run, with_separate_findings
from portkit.errors import ConversionError
from portkit.patching.registry import all_patches, select
from portkit.runtime.binaries import Runtime, open_runtime
from portkit.runtime.build import built_runtime
from portkit.runtime.engine import Unsupported
from portkit.system import worker
from portkit.system.cache import DiskCache
from portkit.system.fingerprint import fingerprint
from portkit.system.worker import Worker
from portkit.upstream import quirks
from portkit.upstream.atlas import CLAMP
from portkit.upstream.flags import PARTS
from portkit.upstream.tree import pin
from portkit.wrappers.job import reason_to_only_warn

if TYPE_CHECKING:
    from portkit.atlas import lookup
    from portkit.reference import miniature
    from portkit.verification import reference_jobs
else:
    lookup = worker.module("portkit.atlas.lookup")
    miniature = worker.module("portkit.reference.miniature")
    reference_jobs = worker.module("portkit.verification.reference_jobs")

MINIATURES = DiskCache("miniatures")
SECONDS_TO_EXPLAIN = 45
COVERED = "The atlas has tried each of its settings on a miniature, and llama.cpp and transformers agreed."


def check_architecture(context: ConversionContext) -> None:
    """Record whether llama.cpp follows the source's config. Use a miniature, or the atlas if none can run."""
    findings, options = context.findings, context.options
    if "dry_run" not in context.flags or options.verify:
        _check_miniature(context)
    ran = "miniature" in findings.checks and findings.checks["miniature"].status != NOT_RUN
    is_whole = not context.source.adapter and not context.source.unrecognised and not context.flags.first(*PARTS)
    may_be_missed = not findings.problems and any(map(CLAMP.search, context.source.settings))
    if is_whole and (not ran or may_be_missed) and "miniature" not in options.skip_checks and context.commit == pin():
        _check_by_atlas(context, only_clamps=ran)


def probing_runtime(context: ConversionContext) -> Runtime:
    """Return a runtime that can run this conversion's miniature, or raise Unsupported. It never starts a build."""
    if context.checkpoint.adapter:
        raise Unsupported("An adapter is run only on its base, by the proof.")
    if flag := context.flags.first(*PARTS, "bigendian"):
        raise Unsupported(f"With {flag}, the file is not one that llama.cpp runs here by itself.")
    if context.options.runtime:
        return open_runtime(context.options.runtime, context.reporter).engine(Path()).probe().runtime
    if context.commit != pin():
        raise Unsupported("The runtime is built from the pinned commit, and the converter is another commit's.")
    if folder := built_runtime(pin()):
        return Runtime(folder, context.reporter, pin())
    raise Unsupported("The runtime isn't built. `portkit upstream build` compiles it once, and then these always run.")


def _check_miniature(context: ConversionContext) -> None:
    findings = context.findings
    if "miniature" in context.options.skip_checks:
        findings.not_run("It was left out with --skip-check.", "miniature")
        return
    try:
        check = _cached_result(Workbench(context, probing_runtime(context)))
    except (Unsupported, NoVerdict) as error:
        findings.not_run(str(error), "miniature")
    else:
        _report(check, findings, reason_to_only_warn(context.options), "settings")


def _check_by_atlas(context: ConversionContext, only_clamps: bool) -> None:
    options = context.options
    try:
        is_last_check = not options.verify and not context.inspecting
        faults = Worker(context.tree).run(lookup.known_faults, context.source, only_clamps, is_last_check)
    except ConversionError:
        dry_run(
            with_separate_findings(context), "f32"
        )  # if the config doesn't fit the weights, this raises a clearer error
        raise
    patches = (patch.name for patch in select(all_patches(options.wrapper), context.source, options.without))
    warn_reason = reason_to_only_warn(options, patches) if faults else None
    for check in faults:
        _report(check, context.findings, warn_reason, "miniature")


def _report(check: Check, findings: Findings, warn_reason: str | None, also_skipped_by: str) -> None:
    if check.status == FAILED:
        findings.refuse_unless(warn_reason, check.reason, CANNOT_RUN, check.name, also_skipped_by)
        return
    findings.record(check)
    if check.status == LIMITED:
        findings.warn(f"{check.reason} {SLIGHT}")


def _cached_result(bench: Workbench) -> Check:
    match MINIATURES.get(key := cache_key(bench)):
        case {"result": str(status), "reason": str(reason)}:
            return Check("miniature", status, detail=reason)
    check = Check("miniature", PASSED, detail=COVERED) if _is_covered(bench) else _judge(bench)
    MINIATURES.put(key, check.stored())
    return check


def cache_key(bench: Workbench) -> str:
    """Return the fingerprint under which a miniature's result is cached."""
    options = bench.context.options
    choices = (sorted(options.without), options.trust_remote_code, wrapper_files(options.wrapper))
    return fingerprint(bench.context.checkpoint.config, choices, bench.runtime.commit, bench.runtime.binaries)


def _is_covered(bench: Workbench) -> bool:
    context = bench.context
    as_surveyed = not context.options.without and not context.options.wrapper and bench.runtime.commit is not None
    return as_surveyed and bench.run(lookup.is_covered, context.checkpoint.config, context.tree)


def _judge(bench: Workbench) -> Check:
    bench.runtime.reporter.step("Trying a miniature of it in llama.cpp and transformers (once)")
    floats = without_quantization(bench.context.checkpoint.config)
    facts = bench.run(reference_jobs.source_facts, floats, Path(), False)
    if facts.no_reference:
        raise NoVerdict(facts.no_reference)
    real, tolerated = quirks.without_small_difference(floats)
    config, all_experts = shrink.miniatures(real, bench.context.checkpoint)
    outcome, fewer_experts = None, config != all_experts
    if (window := facts.settings.window or 0) > TOKENS // 2:
        with suppress(NoVerdict):
            outcome = bench.attempt(shortened := shrink.with_short_window(config, window))
        # llama.cpp hard-codes some windows. One that it ignores is handled by capping the context length.
        config, outcome = (shortened, outcome) if outcome and outcome.window == shrink.WINDOW else (config, None)
    outcome = bench.confirmed(outcome or bench.attempt(config), config)
    if outcome.result == FAILED and fewer_experts:
        with suppress(NoVerdict):  # llama.cpp's graph may depend on the number of experts
            outcome = min(outcome, bench.attempt(all_experts), key=Agreement.rank)
    summary = f"On a miniature with random weights, llama.cpp differs from transformers by {outcome.figure}."
    if outcome.result != PASSED:
        bench.runtime.reporter.step("Looking for the setting that llama.cpp doesn't follow")
        return Check("miniature", outcome.result, detail=f"{summary} {_find_cause(bench, config)}")
    if tolerated:
        return Check(
            "miniature", LIMITED, detail=f"llama.cpp doesn't follow the setting {tolerated}. Apart from that: {summary}"
        )
    return Check("miniature", PASSED, detail=summary)


def _find_cause(bench: Workbench, config: dict[str, Any]) -> str:
    if cause := quirks.CANNOT_EXPRESS.get(config.get("model_type", "")):
        return cause
    deadline = time.monotonic() + SECONDS_TO_EXPLAIN
    for setting, changed in bench.run(miniature.alternatives, config):
        if time.monotonic() > deadline:
            return "No setting that there was time to try explains it."
        with suppress(NoVerdict):
            if bench.attempt(changed).result == PASSED:
                return f"llama.cpp doesn't follow the setting {setting}: without it they agree."
    return f"No setting explains it alone, so llama.cpp's {bench.context.checkpoint.architecture} may itself differ."
