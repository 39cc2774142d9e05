"""Refuses, before any weights are downloaded, a source that has no reference to compare with."""

from typing import TYPE_CHECKING

from portkit.checkpoint import Checkpoint, own_code
from portkit.checks import PASSED, WITHOUT_PROOF, Check
from portkit.conversion.context import ConversionContext
from portkit.system import worker
from portkit.system.worker import Worker
from portkit.upstream.atlas import shipped_atlas

if TYPE_CHECKING:
    from portkit.reference import modeling
else:
    modeling = worker.module("portkit.reference.modeling")


def check_provable(context: ConversionContext, checkpoint: Checkpoint) -> None:
    options, findings, atlas = context.options, context.findings, shipped_atlas()
    # Without an architecture's name, the converter gives the better error.
    is_named = checkpoint.architecture or "mistral_format" in context.flags
    if not is_named or findings.problems or "vocab_only" in context.flags:
        return
    if own_code.own_class(checkpoint) and options.trust_remote_code:
        return
    if own_code.is_adopted(checkpoint):
        findings.record(Check("code", PASSED, detail=own_code.adopted_message(checkpoint)))
    untrusted, name = own_code.needs_trust(checkpoint), checkpoint.architecture or "model in Mistral's own layout"
    if not untrusted and not (options.verify or context.inspecting):
        return
    is_known = atlas.architectures.get(name) in atlas.families or Worker().run(modeling.is_known, checkpoint)
    if untrusted and is_known:  # llama.cpp would run transformers' model of the same name
        cure = f"If it computes just what transformers' {name} does, you can also remove auto_map."
        findings.refuse(f"{own_code.untrusted_message(checkpoint)} {cure}", None if options.verify else "code")
    elif not is_known:
        lacking = f"transformers has no {name}, and the checkpoint names no code, so there is nothing to compare with."
        message = f"{own_code.untrusted_message(checkpoint) if untrusted else lacking} {WITHOUT_PROOF}"
        if context.inspecting:
            findings.warn(message)
        elif options.verify:
            findings.refuse(message)
