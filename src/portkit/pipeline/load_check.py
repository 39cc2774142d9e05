"""Checks that llama.cpp opens a finished file and builds its graph. It never starts a build of the runtime."""

import re
from dataclasses import replace

from portkit.atlas.miniature_check import probing_runtime
from portkit.checks import LIMITED, PASSED, Check
from portkit.conversion.artifact import Artifact, link_shards
from portkit.conversion.context import ConversionContext
from portkit.errors import list_some
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Unsupported
from portkit.system.files import links_folder, most_open_files
from portkit.system.workspace import workspace
from portkit.upstream import quirks
from portkit.wrappers.job import reason_to_only_warn


def check_loads(context: ConversionContext, artifact: Artifact) -> Artifact:
    """Check that the runtime opens the file and builds its graph. The weights are not read."""
    findings = context.findings.branch(artifact.checks)
    if context.options.verify:  # verifying will run it
        return artifact
    try:
        runtime = probing_runtime(context)
    except Unsupported as reason:
        findings.not_run(str(reason), "loads")
        return replace(artifact, checks=findings.checks)
    if len(artifact.shards) > most_open_files() - 16:
        findings.not_run("llama.cpp holds every shard open, and `ulimit -n` doesn't allow so many.", "loads")
        return replace(artifact, checks=findings.checks)
    # If the miniature check passed, transformers also ignores any tensor that llama.cpp ignores.
    agreed = context.target.is_gguf or findings.checks["miniature"].result in (PASSED, LIMITED)
    with workspace(links_folder(artifact.folder)) as scratch:
        path = link_shards(artifact.shards, scratch)
        answer, _ = runtime.engine(scratch).probe().ask(path, ["-c", "256"], runs=[], weights=False, leaves=not agreed)
        unused = _unused_tensors(GgufModel.read(path), answer["leaves"]) if answer.get("leaves") else []
    error = re.sub(r"^(\S*/|llama_model_load: error loading model: )", "", answer.get("error", ""))
    if "unknown model architecture" in error or ("model" in answer and "loaded" not in answer):
        # Speech codecs, draft models and the like, which are run by other programs or beside another model.
        findings.not_run(f"llama.cpp doesn't run this file by itself: {error}", "loads")
    elif error:
        fault = f"llama.cpp can't load what its converter makes of this {context.checkpoint.architecture}: {error}."
        advice = "It doesn't support this variant of the architecture."
        findings.refuse_unless(reason_to_only_warn(context.options), fault, advice, "loads", "metadata")
        findings.raise_problems()
    else:
        findings.ran("loads")
    if unused:
        fault = f"llama.cpp loads {list_some(unused)}, and doesn't use them. Only the proof shows whether that matters."
        findings.record(Check("leftovers", LIMITED, detail=fault))
        findings.warn(fault)
    return replace(artifact, checks=findings.checks)


def _unused_tensors(model: GgufModel, leaves: list[str]) -> list[str]:
    """Return the file's tensors that the graph for one token doesn't use, apart from those of draft (MTP) layers."""
    layers = model.header.layers
    return [
        name
        for name in sorted(model.tensors.keys() - set(leaves))
        if not quirks.may_be_unused(name) and not (name.startswith("blk.") and int(name.split(".")[1]) >= layers)
    ]
