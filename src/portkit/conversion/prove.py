"""The stage that holds a finished file against its source."""

from dataclasses import replace

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion.artifact import Artifact
from portkit.conversion.lossless import lossless
from portkit.conversion.quantize import link_finished
from portkit.conversion.reading import Reading
from portkit.errors import ConversionError
from portkit.findings import NOT_RUN, Verdict, unproven
from portkit.system.files import for_links
from portkit.system.workspace import workspace
from portkit.upstream.runtime import open_runtime
from portkit.verification.evaluation import Trial
from portkit.verification.examine import examine
from portkit.verification.report import Report, VerificationFailed
from portkit.verification.standards import Standard, from_source

RUNTIME_CHECKS = ("tokens", "tensors", "logits", "range", "chat")
PROJECTOR_CHECKS = ("projector", "image", "audio")


def prove(reading: Reading, artifact: Artifact) -> Artifact:
    request, findings = reading.request, reading.findings.branch(artifact.checks)
    report = _verify(reading, artifact) if request.proves else None
    if report:
        for check in report.checks:
            findings.record(check.name, Verdict(check.status, check.reason))
    elif request.base:
        findings.not_run("`portkit verify --lora` runs an adapter on its base.", "logits")
    elif flag := reading.options.asked.flag("vocab_only", "mmproj", "remote"):
        findings.not_run(f"With {flag} there is no whole language model to run.", *RUNTIME_CHECKS)
    else:
        findings.not_run("--verify runs the file in llama.cpp.", *RUNTIME_CHECKS)
    if projector := artifact.projector:
        if not report:
            findings.not_run("--verify runs the projector in libmtmd.", "projector")
        own = {name: verdict for name, verdict in findings.checks.items() if name in PROJECTOR_CHECKS}
        ran = {name: verdict for name, verdict in projector.checks.items() if name in ("shapes", "values")}
        artifact = replace(artifact, projector=replace(projector, checks=ran | own))
    if request.strict and (lines := unproven(findings.checks)):
        raise ConversionError(
            "\n".join(["NOT PROVEN: with --strict every check has to run, and these didn't.", *lines])
        )
    if report and not report.complete:
        findings.warn(f"The file is not fully verified. {report.summary(NOT_RUN)}")
    # The scans are of the bytes on their way to the disk; a report has read them back.
    for shard in (*artifact.shards, *(projector.shards if projector else ())):
        if shard.path.stat().st_size != shard.scan.size or (
            report and report.sha256.get(shard.name) != shard.scan.sha256
        ):
            raise ConversionError(
                f"{shard.name} on the disk is not what was written. Check the disk, and run it again."
            )
    return replace(artifact, checks=findings.checks, report=report)


def trial_and_standard(reading: Reading) -> tuple[Trial, Standard]:
    options = reading.options
    trial = Trial(open_runtime(options.runtime, reading.reporter), options.trust_remote_code, options.max_kl)
    rounded = reading.merging is not None and lossless_type(reading.checkpoint) != "f32"
    exact = replace(lossless(reading.checkpoint, None, options, reading.reporter, reading.tree), rounded=rounded)
    return trial, from_source(reading.source, reading.merging, trial, exact, reading.shared)


def _verify(reading: Reading, artifact: Artifact) -> Report:
    trial, standard = trial_and_standard(reading)
    with workspace(for_links(artifact.folder)) as links:
        trial = replace(
            trial, projector=link_finished(artifact.projector.shards, links) if artifact.projector else None
        )
        report = examine(link_finished(artifact.shards, links), trial, standard)
    if not report.passed:
        raise VerificationFailed(report)
    return report
