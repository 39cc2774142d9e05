"""Defines the order of a conversion's stages. Every command that reads a source or writes a file goes through here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from portkit.atlas.adapter_targets import adapted_matrices
from portkit.atlas.miniature_check import check_architecture
from portkit.checkpoint import kind as kinds
from portkit.conversion import projector
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.destination import plan_output
from portkit.conversion.gguf_input import require_unquantized
from portkit.conversion.gguf_output import write_from_gguf
from portkit.conversion.merge import merge_adapter
from portkit.conversion.outtypes import IMATRIX, PROJECTOR, is_fitted, measures_imatrix
from portkit.conversion.reading import read_source
from portkit.conversion.write import guess_auto_type, write
from portkit.errors import ConversionError, InputError
from portkit.fitting.calibration import Calibration, prepare_calibration
from portkit.fitting.candidates import Candidates
from portkit.fitting.importance import measure_imatrix
from portkit.fitting.rounding import require_roundable, round_with_gptq
from portkit.fitting.search import Search
from portkit.pipeline import goals, saving
from portkit.pipeline.load_check import check_loads
from portkit.pipeline.proof import prove, start_proof, with_quality
from portkit.pipeline.result import Conversion
from portkit.runtime.binaries import open_runtime
from portkit.system.files import remove_tree
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure_tree

Guard = Callable[[Artifact], AbstractContextManager[object]]


def prepare(
    context: ConversionContext,
    stack: ExitStack,
    plan: Callable[[ConversionContext], Artifact] | None = None,
    merge_in: Path | None = None,
) -> tuple[ConversionContext, list[Artifact]]:
    """Run the stages that all outputs of one source share, and return the output that `plan` chooses, if any.

    The context is valid until `stack` closes. A merge by peft is saved in `merge_in`, or else beside the output.
    """
    context = read_source(context, stack)
    if not should_continue(context):
        return context, []
    context = replace(context, tree=ensure_tree(context.commit, context.reporter))
    for each in context.inputs:
        stack.enter_context(each.hashing())
    outputs = [plan(context)] if plan else []
    for output in outputs:
        saving.check_names(context, output)
        if context.target.is_gguf:
            require_unquantized(context, output.outtype)
    if context.options.verify:
        open_runtime(context.options.runtime, context.reporter)  # fail early if there is no runtime
    if context.target.is_gguf:
        return context, outputs
    check_architecture(context)
    if not should_continue(context):
        return context, []
    if context.target.is_adapter:
        context = replace(context, adapted=adapted_matrices(context))
    if context.adapter_to_merge and not context.inspecting:
        context = replace(
            context, checkpoint=stack.enter_context(merge_adapter(context, merge_in or outputs[0].folder))
        )
    return context, outputs


def produce(
    context: ConversionContext, outputs: list[Artifact], guard: Guard = lambda _: nullcontext()
) -> list[Conversion]:
    """Calibrate once, then write, prove and save each output. `guard` wraps each one, and may catch its errors."""
    results = []
    with ExitStack() as stack:
        context, calibration = _calibrate(context, outputs, stack)
        search = calibration and Search(context, calibration)
        for output in outputs:
            with guard(output), workspace(output.folder) as folder, workspace() as scratch:
                artifact = replace(output, folder=folder)
                if search and is_fitted(output.outtype) and not output.plan:
                    artifact = goals.with_plan(context, search, artifact, partial(_write_trial, search.calibration))
                artifact = _rounded(context, calibration, artifact)
                results.append(_produce_one(context, artifact, scratch))
                if artifact.stored_blocks:
                    remove_tree(artifact.stored_blocks)
    return results


def _rounded(context: ConversionContext, calibration: Calibration | None, artifact: Artifact) -> Artifact:
    uses_gptq = context.options.uses_gptq and artifact.outtype != IMATRIX
    return round_with_gptq(context, calibration, artifact) if calibration and uses_gptq else artifact


def _write_trial(calibration: Calibration, context: ConversionContext, artifact: Artifact) -> Artifact:
    artifact = _rounded(context, calibration, artifact)
    return write_from_gguf(context, artifact) if context.target.is_gguf else write(context, artifact)


def run(context: ConversionContext, plan: Callable[[ConversionContext], Artifact] | None = None) -> Conversion:
    """Run every stage, for the output that `plan` chooses, or else for the one that the options describe."""
    with ExitStack() as stack:
        return produce(*prepare(context, stack, plan or _plan_model))[0]


def should_continue(context: ConversionContext) -> bool:
    """Return whether to continue. A conversion raises its problems; an inspection goes on while it can find more."""
    findings, source = context.findings, context.source
    if not context.inspecting:
        findings.raise_problems()
    return not findings.problems or (bool(source.config) and findings.all_skippable and bool(source.weights))


def _plan_model(context: ConversionContext) -> Artifact:
    output = plan_output(context, partial(guess_auto_type, context))
    if has_projector := projector.is_wanted(context):
        projector.require_convertible(context)
    return replace(output, has_projector=has_projector)


def _calibrate(
    context: ConversionContext, outputs: list[Artifact], stack: ExitStack
) -> tuple[ConversionContext, Calibration | None]:
    """Prepare the calibration if any output needs it, and measure an imatrix if one is asked for or needed."""
    outtypes, uses_gptq = tuple(each.outtype for each in outputs), context.options.uses_gptq
    sizes = [each for each in outputs if is_fitted(each.outtype) and not each.plan]
    needs_imatrix = measures_imatrix(outtypes, context.options)
    if not (sizes or needs_imatrix or uses_gptq) or "dry_run" in context.flags:
        return context, None
    calibration = stack.enter_context(prepare_calibration(context, outputs))
    kind = kinds.kind_of(context.checkpoint, calibration.layout.tensors)
    if (sizes or uses_gptq) and kind != kinds.GENERATION:
        flag, cure = ("--fit", "Give --outtype instead") if sizes else ("--rounding gptq", "Leave it out")
        raise InputError(f"{flag} supports only text-generation models, and this model's kind is {kind}. {cure}.")
    if uses_gptq:
        require_roundable(calibration)
    if not needs_imatrix:
        return context, calibration
    for output in sizes:
        goals.require_reachable(context, Candidates.of(context, calibration), output)
    imatrix = measure_imatrix(context, calibration)
    return replace(context.with_options(imatrix=imatrix), measured_imatrix=True), calibration


def _produce_one(context: ConversionContext, artifact: Artifact, scratch: Path) -> Conversion:
    if artifact.outtype == IMATRIX:
        return saving.save_imatrix(context, artifact)
    if artifact.outtype == PROJECTOR:
        context, artifact = projector.for_model(context, artifact)
    if artifact.has_projector:
        artifact = replace(artifact, projector=write(*projector.for_model(context, artifact)))
    if context.target.is_gguf:
        early, artifact = None, write_from_gguf(context, artifact, last=True)
    else:
        early = start_proof(context, artifact, scratch)
        artifact = write(context, artifact, last=not context.options.verify, consumer=early.consumer if early else None)
    if not artifact.shards:  # a dry run
        return Conversion((), None, None, artifact.patches, tuple(context.findings.warnings), None, artifact.printed)
    if artifact.size_limit and (excess := sum(each.scan.size for each in artifact.shards) - artifact.size_limit) > 0:
        raise ConversionError(f"The file came out {excess:,} bytes larger than planned. Give --fit that much less.")
    artifact = check_loads(context, artifact)
    context.reporter.step("Hashing the source")
    origins = context.origins()
    artifact, report = prove(context, artifact, early)
    artifact = with_quality(context, artifact, report)
    return saving.save(context, saving.with_manifest(context, artifact, origins), report)
