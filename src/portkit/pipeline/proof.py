"""Runs the stage that verifies a finished file by comparing it with its source."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checks import FAILED, NOT_RUN, Check, Stage, checks_of, unproven
from portkit.conversion.artifact import Artifact, link_shards
from portkit.conversion.context import ConversionContext
from portkit.errors import ConversionError, OutOfResources, PortkitError
from portkit.runtime.binaries import open_runtime
from portkit.system.files import links_folder
from portkit.system.workspace import workspace
from portkit.verification.lossless_pass import LosslessPass
from portkit.verification.reference import Reference, from_source
from portkit.verification.report import Report, VerificationFailed
from portkit.verification.run_checks import lossless_pass, verify_file
from portkit.verification.tasks.vision import check_projector


@dataclass(frozen=True)
class EarlyProof:
    """What is prepared before a file is written, so that its tensors are compared and run as they are written."""

    reference: Reference
    consumer: LosslessPass


def start_proof(context: ConversionContext, artifact: Artifact, scratch: Path) -> EarlyProof | None:
    """Prepare the proof, if one is asked for. `scratch` has to last until it is finished."""
    if not context.options.proves or artifact.runs_with or "dry_run" in context.flags:
        return None
    try:
        reference = from_source(context)
    except OutOfResources:
        raise
    except PortkitError:  # the converter's checks will name the cause better; if they don't, proving raises it again
        return None
    engine = open_runtime(context.options.runtime, context.reporter).engine(scratch)
    return EarlyProof(reference, lossless_pass(engine, reference).as_consumer())


def prove(context: ConversionContext, artifact: Artifact, early: EarlyProof | None) -> tuple[Artifact, Report | None]:
    """Verify the files if that was asked for, and return the artifact with the result of every check."""
    if artifact.runs_with:
        return _prove_projector(context, artifact, artifact.runs_with), None
    findings, proof_checks = context.findings.branch(artifact.checks), checks_of(Stage.PROOF, only=True)
    report = _verify(context, artifact, early) if context.options.proves else None
    if report:
        for check in report.checks:
            findings.record(check)
    elif context.target.is_adapter:
        findings.not_run("`portkit verify --lora` runs an adapter on its base.", "logits")
    elif flag := context.flags.first("vocab_only", "mmproj", "remote"):
        findings.not_run(f"With {flag} there is no whole language model to run.", *proof_checks)
    else:
        findings.not_run("--verify runs the file in llama.cpp.", *proof_checks)
    if projector := artifact.projector:
        if not report:
            findings.not_run("--verify runs the projector in libmtmd.", "projector")
        artifact = replace(artifact, projector=_with_own_checks(projector, findings.checks.values()))
    if context.options.strict and (lines := unproven(findings.checks)):
        raise ConversionError(
            "\n".join(["NOT PROVEN: with --strict every check has to run, and these didn't.", *lines])
        )
    if report and not report.complete:
        findings.warn(f"The file is not fully verified. {report.summary(NOT_RUN)}")
    # The scans hashed the bytes as they were written; the report hashed them as read back from the disk.
    for shard in (*artifact.shards, *(projector.shards if projector else ())):
        if shard.path.stat().st_size != shard.scan.size or (
            report and report.sha256.get(shard.name) != shard.scan.sha256
        ):
            raise ConversionError(
                f"{shard.name} on the disk is not what was written. Check the disk, and run it again."
            )
    return replace(artifact, checks=findings.checks), report


def _with_own_checks(projector: Artifact, checks: Iterable[Check]) -> Artifact:
    """Return the projector with the checks that are about it, and without those of its language model."""
    written = {name: check for name, check in projector.checks.items() if name in ("shapes", "values")}
    return replace(
        projector, checks=written | {each.name: each for each in checks if each.name in checks_of(Stage.PROJECTOR)}
    )


def _verify(context: ConversionContext, artifact: Artifact, early: EarlyProof | None) -> Report:
    runtime = open_runtime(context.options.runtime, context.reporter)
    reference = early.reference if early else from_source(context)
    with workspace(links_folder(artifact.folder)) as links:
        projector = link_shards(artifact.projector.shards, links) if artifact.projector else None
        first = link_shards(artifact.shards, links)
        report = verify_file(
            first, runtime, reference, context.options, projector=projector, as_written=artifact.consumed
        )
    if not report.passed:
        raise VerificationFailed(report)
    return report


def _prove_projector(context: ConversionContext, projector: Artifact, model: Path) -> Artifact:
    runtime, reference = open_runtime(context.options.runtime, context.reporter), from_source(context)
    with workspace(links_folder(projector.folder)) as scratch:
        checks = list(check_projector(model, link_shards(projector.shards, scratch), runtime, reference, scratch, {}))
    unacceptable = (FAILED, NOT_RUN) if context.options.strict else (FAILED,)
    if faults := [each for each in checks if each.status in unacceptable]:
        raise ConversionError("\n".join(f"{each.name}: {each.reason}" for each in faults))
    return _with_own_checks(projector, checks)
