"""The checks that ask llama.cpp itself, on every conversion. They never start a build of the runtime."""

import re
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint import Checkpoint
from portkit.conversion import miniature
from portkit.conversion.artifact import Artifact
from portkit.conversion.quantize import link_finished
from portkit.conversion.reading import Reading
from portkit.conversion.workbench import Workbench
from portkit.errors import ConversionError, some
from portkit.events import Reporter
from portkit.findings import FAILED, LIMITED, PASSED, Findings, Verdict
from portkit.gguf_file.model import Model
from portkit.intake.options import PARTS, Options
from portkit.system.files import for_links, most_open_files
from portkit.system.storage import is_intact
from portkit.system.workspace import workspace
from portkit.upstream import quirks
from portkit.upstream.build import PROBE, built
from portkit.upstream.runtime import Runtime, open_runtime
from portkit.upstream.tree import full_commit, pin
from portkit.verification.agreement import CANNOT_RUN, SLIGHT
from portkit.verification.evaluation import Trial
from portkit.verification.probe import ABSENT, Probe


def runtime_for(checkpoint: Checkpoint, options: Options, reporter: Reporter) -> Runtime | str:
    """Or why the runtime can't judge this conversion."""
    if checkpoint.adapter:
        return "`portkit verify --lora` runs an adapter on its base."
    if flag := options.asked.flag(*PARTS, "bigendian"):
        return f"With {flag}, the file is not one that llama.cpp runs here by itself."
    if options.runtime:
        runtime = open_runtime(options.runtime, reporter)
        return runtime if (runtime.folder / PROBE).exists() else ABSENT
    if full_commit(options.upstream) != pin():
        return "The runtime is built from the pin, and the converter is another commit's."
    if (folder := built(pin())) and is_intact(folder / PROBE):
        return Runtime(folder, reporter, pin())
    return "The runtime isn't built. `portkit upstream build` compiles it once, and then these always run."


def try_miniature(checkpoint: Checkpoint, options: Options, tree: Path, findings: Findings, reporter: Reporter) -> None:
    if "miniature" in options.skip_checks:
        findings.not_run("It was left out with --skip-check.", "miniature")
    elif isinstance(runtime := runtime_for(checkpoint, options, reporter), str):
        findings.not_run(runtime, "miniature")
    elif (verdict := miniature.verdict(Workbench(checkpoint, options, runtime, tree))).result == FAILED:
        findings.refuse_unless(options.excuse, verdict.reason, CANNOT_RUN, "miniature", "settings")
    else:
        findings.record("miniature", verdict)
        if verdict.result == LIMITED:
            findings.warn(f"{verdict.reason} {SLIGHT}")


def self_check(reading: Reading) -> None:
    options = reading.options
    if "dry_run" in options.asked:
        return
    try_miniature(reading.source, options, reading.tree, reading.findings, reading.reporter)
    if reading.request.proves and reading.findings.problems:  # as verifying would have ended, only sooner
        raise ConversionError("\n".join(reading.findings.problems))
    reading.findings.raise_problems()


def check_loads(reading: Reading, artifact: Artifact) -> Artifact:
    """The runtime opens the file and builds its graph, without reading the weights."""
    findings = reading.findings.branch(artifact.checks)
    if reading.request.proves:  # verifying will run it
        return artifact
    if isinstance(runtime := runtime_for(reading.checkpoint, reading.options, reading.reporter), str):
        findings.not_run(runtime, "loads")
        return replace(artifact, checks=findings.checks)
    if len(artifact.shards) > most_open_files() - 16:
        findings.not_run("llama.cpp holds every shard open, and `ulimit -n` doesn't allow so many.", "loads")
        return replace(artifact, checks=findings.checks)
    # After a miniature has agreed, a tensor that llama.cpp does without is one that transformers does without.
    cleared = findings.checks["miniature"].result in (PASSED, LIMITED)
    with workspace(for_links(artifact.folder)) as scratch:
        path = link_finished(artifact.shards, scratch)
        answer, _ = Probe(Trial(runtime), scratch).ask(path, ["-c", "256"], runs=[], weights=False, leaves=not cleared)
        unused = _unused(Model.read(path), answer["leaves"]) if answer.get("leaves") else []
    error = re.sub(r"^(\S*/|llama_model_load: error loading model: )", "", answer.get("error", ""))
    if "unknown model architecture" in error or ("model" in answer and "loaded" not in answer):
        # Speech codecs, draft models and the like, which are run by other programs or beside another model.
        findings.not_run(f"llama.cpp doesn't run this file by itself: {error}", "loads")
    elif error:
        fault = f"llama.cpp can't load what its converter makes of this {reading.checkpoint.architecture}: {error}."
        cure = "It doesn't support this variant of the architecture."
        findings.refuse_unless(reading.options.excuse, fault, cure, "loads", "metadata")
        findings.raise_problems()
    else:
        findings.ran("loads")
    if unused:
        fault = f"llama.cpp loads {some(unused)}, and doesn't use them. `portkit verify` shows whether that matters."
        findings.record("leftovers", Verdict(LIMITED, fault))
        findings.warn(fault)
    return replace(artifact, checks=findings.checks)


def _unused(model: Model, leaves: list[str]) -> list[str]:
    """The file's tensors that are not in the graph for a token, apart from the layers that draft."""
    layers = model.header.layers
    return [
        name
        for name in sorted(model.tensors.keys() - set(leaves))
        if not quirks.may_be_idle(name) and not (name.startswith("blk.") and int(name.split(".")[1]) >= layers)
    ]
