"""Runs the stage that verifies a finished file by comparing it with its source."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint import kind
from portkit.checks import NOT_RUN, WITHOUT_PROOF, Check, Stage, checks_of, unproven
from portkit.conversion.artifact import Artifact, link_shards
from portkit.conversion.context import ConversionContext
from portkit.conversion.manifest import PROVEN, PROVEN_AGAINST_INPUT, PROVEN_ON_MINIATURE, QUALITIES, UNPROVEN
from portkit.conversion.write import dry_run, with_separate_findings
from portkit.errors import ConversionError, InputError, OutOfResources, PortkitError
from portkit.gguf_file.model import GgufModel
from portkit.pipeline.adapter_proof import verify_adapter
from portkit.runtime.binaries import open_runtime
from portkit.system.files import links_folder
from portkit.system.workspace import workspace
from portkit.verification.against_input import verify_against_input
from portkit.verification.lossless_pass import LosslessPass
from portkit.verification.quality import measure_quality
from portkit.verification.reference import Reference, from_source
from portkit.verification.report import MINIATURE, Report, VerificationFailed
from portkit.verification.run_checks import lossless_pass, paged_if_large, verify_file, verify_vocabulary
from portkit.verification.tasks.vision import check_projector

NO_VERIFY = "Left out by --no-verify, so the file is unproven."


@dataclass(frozen=True)
class EarlyProof:
    """What is prepared before a file is written, so that its tensors are compared and run as they are written."""

    reference: Reference
    consumer: LosslessPass


def start_proof(context: ConversionContext, artifact: Artifact, scratch: Path) -> EarlyProof | None:
    """Prepare the proof of a whole model. `scratch` has to last until it is finished."""
    if not context.options.verify or artifact.runs_with or context.target.is_adapter or "vocab_only" in context.flags:
        return None
    try:
        reference = from_source(context)
    except OutOfResources:
        raise
    except PortkitError:  # the converter's checks will name the cause better; if they don't, proving raises it again
        return None
    if reference.original and (reason := reference.original.facts.no_reference):
        dry_run(with_separate_findings(context), "auto")  # if it doesn't convert at all, that is the better error
        raise InputError(f"{reason} {WITHOUT_PROOF}")
    engine = open_runtime(context.options.runtime, context.reporter).engine(scratch)
    return EarlyProof(reference, lossless_pass(engine, reference).as_consumer())


def prove(context: ConversionContext, artifact: Artifact, early: EarlyProof | None) -> tuple[Artifact, Report | None]:
    """Verify the files unless the user opted out, and return the artifact with the result of every check."""
    if artifact.runs_with:
        return _prove_projector(context, artifact, artifact.runs_with), None
    findings = context.findings.branch(artifact.checks)
    report = _verify(context, artifact, early) if context.options.verify else None
    for check in report.checks if report else ():
        findings.record(check)
    if not report:
        findings.not_run(NO_VERIFY, *(["logits"] if context.target.is_adapter else checks_of(Stage.PROOF, only=True)))
    verdict = UNPROVEN if not report else PROVEN_ON_MINIATURE if report.reference == MINIATURE else PROVEN
    artifact = replace(artifact, verdict=PROVEN_AGAINST_INPUT if report and context.target.is_gguf else verdict)
    if projector := artifact.projector:
        if not report:
            findings.not_run(NO_VERIFY, "projector")
        artifact = replace(artifact, projector=_with_own_checks(projector, findings.checks.values(), verdict))
    if context.options.strict and (lines := unproven(findings.checks)):
        raise ConversionError(
            "\n".join(["NOT PROVEN: with --strict every check has to run, and these didn't.", *lines])
        )
    # The scans hashed the bytes as they were written; the report hashed them as read back from the disk.
    for shard in (*artifact.shards, *(projector.shards if projector else ())):
        if shard.path.stat().st_size != shard.scan.size or (
            report and report.sha256.get(shard.name) != shard.scan.sha256
        ):
            raise ConversionError(
                f"{shard.name} on the disk is not what was written. Check the disk, and run it again."
            )
    return replace(artifact, checks=findings.checks), report


def _with_own_checks(projector: Artifact, checks: Iterable[Check], verdict: str) -> Artifact:
    """Return the projector with the checks that are about it, and without those of its language model."""
    written = {name: check for name, check in projector.checks.items() if name in ("shapes", "values")}
    return replace(
        projector,
        checks=written | {each.name: each for each in checks if each.name in checks_of(Stage.PROJECTOR)},
        verdict=verdict,
    )


def _verify(context: ConversionContext, artifact: Artifact, early: EarlyProof | None) -> Report:
    options, runtime = context.options, open_runtime(context.options.runtime, context.reporter)
    with workspace(links_folder(artifact.folder)) as links:
        projector = link_shards(artifact.projector.shards, links) if artifact.projector else None
        first = link_shards(artifact.shards, links)
        if context.target.is_adapter:
            report = verify_adapter(context, artifact, runtime)
        elif source := context.checkpoint.gguf:
            hashes = {shard.name: shard.scan.sha256 for shard in artifact.shards}  # read back from the disk
            report = verify_against_input(GgufModel.read(first), hashes, source, artifact.consumed, runtime, options)
        elif "vocab_only" in context.flags:
            report = verify_vocabulary(first, runtime, from_source(context), options)
        else:
            reference = early.reference if early else from_source(context)
            report = verify_file(first, runtime, reference, options, projector=projector, as_written=artifact.consumed)
    if not report.passed:
        raise VerificationFailed(report, bool(options.skip_checks or options.without or options.pre_tokenizer))
    return report


def with_quality(context: ConversionContext, artifact: Artifact, report: Report | None) -> Artifact:
    """Return the artifact with the proof's figures, or with closer ones if a card is to rank it among others."""
    logits = (each.figures for each in (report.checks if report else ()) if each.name == "logits")
    figures = {} if context.target.is_adapter else next(logits, {})  # an adapter's figures are of a quantized base
    figures = artifact.quality or {key: figures[key] for key in QUALITIES if key in figures}  # --fit-kl has its own
    if context.ranks_quality and figures and kind.kind_of(context.checkpoint, artifact.tensors) == kind.GENERATION:
        runtime = open_runtime(context.options.runtime, context.reporter)
        with workspace(links_folder(artifact.folder)) as links, workspace() as scratch:
            model = GgufModel.read(link_shards(artifact.shards, links))
            figures = measure_quality(
                paged_if_large(runtime.engine(scratch), model).probe(), model, from_source(context)
            )
    return replace(artifact, quality={key: float(f"{x:.7g}") for key, x in figures.items() if math.isfinite(x)})


def _prove_projector(context: ConversionContext, projector: Artifact, model: Path) -> Artifact:
    if not context.options.verify:
        return _with_own_checks(projector, [Check("projector", NOT_RUN, detail=NO_VERIFY)], UNPROVEN)
    runtime, reference = open_runtime(context.options.runtime, context.reporter), from_source(context)
    with workspace(links_folder(projector.folder)) as scratch:
        checks = tuple(check_projector(model, link_shards(projector.shards, scratch), runtime, reference, scratch, {}))
    if not (
        report := Report(projector.shards[0].name, {}, projector.outtype, reference.label, "", "CPU", checks)
    ).passed:
        raise VerificationFailed(report)
    return _with_own_checks(projector, checks, PROVEN)
