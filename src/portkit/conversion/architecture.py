"""Chooses the converter's class for a checkpoint: its own, a sibling's, or the one that --architecture names."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from portkit.checkpoint import Checkpoint, own_code
from portkit.checkpoint.read import with_weights
from portkit.checks import Findings
from portkit.conversion.context import ConversionContext
from portkit.system import worker
from portkit.system.worker import Worker
from portkit.system.workspace import workspace
from portkit.upstream.atlas import shipped_atlas
from portkit.upstream.sync import ensure_tree

if TYPE_CHECKING:
    from portkit.reference import modeling
    from portkit.wrappers import classes
else:
    modeling = worker.module("portkit.reference.modeling")
    classes = worker.module("portkit.wrappers.classes")

FAR_REACHING = re.compile(r"window|rope|rotary|chunk|position|context|seq")  # a short text may not show these


def choose_class(context: ConversionContext, checkpoint: Checkpoint, must_convert: bool) -> Checkpoint:
    """Return the checkpoint with a stand-in class if it needs one. A refusal names the classes that fit."""
    options, findings = context.options, context.findings
    if options.architecture and options.architecture != checkpoint.architecture:
        return _with_chosen_class(context, checkpoint, options.architecture)
    if not checkpoint.architecture or checkpoint.architecture in shipped_atlas().architectures:
        return checkpoint
    converter = Worker(ensure_tree(context.commit, context.reporter))
    if converter.run(classes.is_supported, checkpoint):
        return checkpoint
    if stand_in := converter.run(classes.sibling, checkpoint):
        return replace(checkpoint, stand_in=stand_in)
    if must_convert and not options.wrapper:  # whose patch may register the class
        context.reporter.step("Looking for a class of the converter's that fits")
        with workspace() as scratch:
            message = converter.run(classes.refusal, with_weights(checkpoint, Findings(), headers_only=scratch))
        needs_trust = "--architecture" in message and own_code.needs_trust(checkpoint) and not options.trust_remote_code
        findings.refuse(f"{message} {own_code.untrusted_message(checkpoint)}" if needs_trust else message)
    return checkpoint


def _with_chosen_class(context: ConversionContext, checkpoint: Checkpoint, name: str) -> Checkpoint:
    converter, findings = Worker(ensure_tree(context.commit, context.reporter)), context.findings
    stand_in, ignored = converter.run(classes.chosen, checkpoint, name)
    is_judged = context.options.verify or context.inspecting
    if not own_code.own_class(checkpoint) and not converter.run(modeling.is_known, checkpoint):
        # As in transformers, model_type says what the model computes. Without a known one, only the user does.
        by_type = converter.run(modeling.class_of_type, checkpoint.model_type)
        reference = {"architectures": [by_type or stand_in.architecture]}
        findings.warn(
            f"The checkpoint has no code of its own, so it is compared with {by_type or stand_in.architecture}."
        )
        model_type = checkpoint.config.get("model_type") if by_type else stand_in.model_type
        checkpoint, is_judged = (
            checkpoint.with_config(checkpoint.config | reference | {"model_type": model_type}),
            False,
        )
    if unseen := [key for key in ignored if not is_judged or FAR_REACHING.search(key)]:
        findings.refuse(
            f"{stand_in.architecture} would ignore {', '.join(unseen)} in config.json, and no check here can show that "
            "this is harmless. Choose another class, or override this if you know that it is.",
            "settings",
        )
    return replace(checkpoint, stand_in=stand_in)
