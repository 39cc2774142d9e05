"""Runs `--rounding gptq` for one output, and keeps its result if it is better on text that it didn't see."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.conversion import write
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.errors import InputError
from portkit.fitting.calibration import Calibration, calibration_worker
from portkit.gguf_file.types import tensor_type
from portkit.quantization.plan import Rounding
from portkit.system import worker
from portkit.system.fingerprint import hash_inputs
from portkit.system.machine import require_disk
from portkit.system.resuming import remembered
from portkit.system.workspace import workspace

if TYPE_CHECKING:
    from portkit.fitting import gptq, trials
else:
    gptq = worker.module("portkit.fitting.gptq")
    trials = worker.module("portkit.fitting.trials")

PLAIN = "This file is rounded as llama-quantize rounds it."


def require_roundable(calibration: Calibration) -> None:
    if calibration.no_reference:
        raise InputError(f"--rounding gptq has to run the model. {calibration.no_reference} Or leave out --rounding.")


def round_with_gptq(context: ConversionContext, calibration: Calibration, artifact: Artifact) -> Artifact:
    """Return the artifact with GPTQ's blocks for its writer, or as it is if GPTQ has nothing to gain."""
    findings, passages = context.findings, calibration.schedule.for_gptq
    with workspace() as scratch:
        headers, plain = calibration.plan(write.with_quantize_settings(artifact, context, scratch)[1])
    if not any(tensor_type(kind).takes_gptq for name, kind in plain.types.items() if name.startswith("blk.")):
        findings.warn(f"GPTQ covers none of the types in the layers of {artifact.outtype}. {PLAIN}")
        return artifact
    if write.keeps_levels(context, artifact.outtype):
        findings.warn(f"GPTQ can't improve on the source's own values, which {artifact.outtype} keeps.")
        return artifact
    folder: Path = calibration.inputs.folder / f"gptq-{hash_inputs(dict(plain.types), passages)[:16]}"
    encoding, tokens = replace(plain, stored=folder), len(passages) * calibration.schedule.length

    def round_and_try() -> list[float]:
        stored = sum(path.stat().st_size for path in folder.rglob("*.npz"))
        require_disk(folder.parent, 2 * sum(header.end for header in headers) - stored)
        rounder = calibration_worker(context, f"Rounding with GPTQ on {tokens:,} tokens")
        rounder.run(gptq.round_model, calibration.inputs, passages, encoding)
        judge = calibration_worker(context, label := "Comparing GPTQ with plain rounding")
        return judge.run(
            trials.measure_kl, calibration.inputs, calibration.schedule.for_trials, [plain, encoding], label
        )

    plain_kl, kl = (float(f"{each:.4g}") for each in remembered(folder / "kl", round_and_try))
    if not kl < plain_kl:
        findings.warn(f"GPTQ gave mean KL {kl:g} on held-out text, and plain rounding {plain_kl:g}. {PLAIN}")
        return artifact
    return replace(artifact, stored_blocks=folder, rounding=Rounding(tokens=tokens, kl=kl, plain_kl=plain_kl))
