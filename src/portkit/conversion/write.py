"""The stage that runs upstream's converter in a worker, and reports what it says and how far it has written."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checkpoint import Checkpoint
from portkit.checkpoint.quantization import for_upstream, lossless_type, sources
from portkit.checkpoint.stage import stage, stage_adapter
from portkit.conversion.artifact import Artifact, Shard
from portkit.conversion.destination import as_template
from portkit.conversion.manifest import Quantizer
from portkit.conversion.outtypes import CONVERTER_TYPES, LEVEL_TYPES, by_converter, most_bits
from portkit.conversion.reading import Reading
from portkit.errors import InputError, size
from portkit.findings import NOT_RUN, SKIPPABLE, Findings
from portkit.gguf_file.imatrix import ImatrixFile
from portkit.intake.options import PARTS, Options
from portkit.patching.claims import check_claim
from portkit.patching.registry import all_patches, select
from portkit.system.machine import file_sha256
from portkit.system.workspace import workspace
from portkit.upstream.build import build_planner
from portkit.upstream.planner import Recipe
from portkit.upstream.quirks import harmless_name
from portkit.upstream.runtime import Runtime, open_runtime
from portkit.upstream.tree import full_commit, pin
from portkit.wrappers.job import PART, Job, Outcome, PlannedFile, Quantizing


def write(reading: Reading, artifact: Artifact) -> Artifact:
    """A type that another llama-quantize is to make is written losslessly here."""
    options, checkpoint, outtype = reading.options, reading.checkpoint, artifact.outtype
    findings, two_steps = reading.findings.branch(), takes_two_steps(outtype, options)
    keeps_levels = options.keeps_levels and outtype in LEVEL_TYPES and not two_steps
    keeps_levels = keeps_levels and any(module.has_few_levels for module in sources(checkpoint))
    _warn_if_quantized_again(checkpoint, outtype, keeps_levels, findings)
    if two_steps and "dry_run" not in options.asked:
        quantizer_runtime(reading)  # if it can't be had, say so before the long work
    first = replace(options, outtype=outtype if by_converter(outtype, options) else lossless_type(checkpoint))
    written = artifact.folder / (
        "lossless.gguf" if two_steps else artifact.template or as_template(artifact.destination.name)
    )
    last = options.single_use and not reading.request.proves and not reading.request.more_types
    with workspace() as scratch:
        job = make_job(checkpoint, first, reading.request.target.name, scratch, written)
        by_atlas = needs_atlas(checkpoint, options, findings)
        job = replace(job, then_bits=most_bits(outtype) if two_steps else 0, by_atlas=by_atlas, adapted=reading.adapted)
        if not by_converter(outtype, options) and not two_steps:
            artifact, recipe = with_recipe(artifact, options, scratch)
            artifact = replace(artifact, quantizer=Quantizer(commit=pin(), kept_levels=keeps_levels))
            job = replace(job, quantizing=Quantizing(recipe, build_planner(reading.reporter), keeps_levels))
        findings.reporter.step("Checking the checkpoint and starting llama.cpp's converter")
        outcome = run_upstream(job, reading.tree, findings, last)
    tensors = tuple(tensor.name for file in outcome.plan for tensor in file.tensors)
    artifact = replace(artifact, tensors=tensors, patches=outcome.fired, checks=findings.checks, opened=outcome.opened)
    if not outcome.scans:
        planned = [
            f"{file.path.name.removesuffix(PART)}: {len(file.tensors)} tensors, about {size(file.size())}"
            for file in outcome.plan
        ]
        return replace(artifact, printed=(*outcome.printed, *planned))
    if options.wrapper and not options.asked.flag(*PARTS):
        check_claim(options.wrapper, outcome.fired, options.without, findings)
    shards = tuple(Shard(file.path, scan) for file, scan in zip(outcome.plan, outcome.scans, strict=True))
    return check_values(reading, replace(artifact, shards=shards))


def _dry_run(reading: Reading, outtype: str, name: str) -> tuple[PlannedFile, ...]:
    options = replace(reading.options.asking("dry_run"), outtype=outtype)
    with workspace() as scratch:
        job = make_job(reading.checkpoint, options, reading.request.target.name, scratch, scratch / name)
        return run_upstream(job, reading.tree, Findings(SKIPPABLE)).plan


def guessed_type(reading: Reading) -> str:
    """Return the type that upstream chooses for `auto`."""
    plan = _dry_run(reading, str(reading.options.outtype), "planned.gguf")
    return "bf16" if any(tensor.type == "BF16" for file in plan for tensor in file.tensors) else "f16"


def planned_names(reading: Reading, artifact: Artifact) -> list[str]:
    """Return the names that upstream will give an output's files. It chooses the shards, and fills in a template."""
    outtype = artifact.outtype if by_converter(artifact.outtype, reading.options) else lossless_type(reading.checkpoint)
    plan = _dry_run(reading, outtype, artifact.template or as_template(artifact.destination.name))
    return [file.path.name.removesuffix(PART) for file in plan]


def takes_two_steps(outtype: str, options: Options) -> bool:
    """The writer quantizes as the pin does. It needs the tensors one by one, in this machine's byte order."""
    others = options.runtime or options.quantizer not in (None, pin())
    return not by_converter(outtype, options) and bool(
        others or options.asked.flag("dry_run", "vocab_only", "use_temp_file", "bigendian")
    )


def with_recipe(artifact: Artifact, options: Options, folder: Path) -> tuple[Artifact, Recipe]:
    """Return llama-quantize's settings. The imatrix is copied, so that its hash is of what was read."""
    recipe = options.recipe(artifact.outtype, artifact.plan)
    if not recipe.imatrix:
        return artifact, recipe
    given = Path(shutil.copyfile(recipe.imatrix, folder / "imatrix.given"))
    copy = ImatrixFile.read(given).copy_without_paths(folder / "imatrix.copy")
    return replace(artifact, imatrix_sha256=file_sha256(given)), replace(recipe, imatrix=copy)


def needs_atlas(checkpoint: Checkpoint, options: Options, findings: Findings) -> bool:
    """Whether the atlas has to stand in for a miniature that hasn't run."""
    ran = "miniature" in findings.checks and findings.checks["miniature"].result != NOT_RUN
    whole = not checkpoint.adapter and not options.asked.flag(*PARTS)
    return whole and not ran and "miniature" not in options.skip_checks and full_commit(options.upstream) == pin()


def quantizer_runtime(reading: Reading) -> Runtime:
    return open_runtime(reading.options.runtime, reading.reporter, reading.options.quantizer)


def make_job(checkpoint: Checkpoint, options: Options, name: str | None, scratch: Path, outfile: Path) -> Job:
    """Stage the checkpoint and select its patches."""
    # Upstream makes the model's name out of the folder's, so the folder gets one that doesn't depend on any path.
    name = re.sub(r"[^\w.-]|^\.", "-", name or _plain_name(checkpoint), flags=re.ASCII)[:200]
    if "remote" not in options.asked:
        checkpoint = for_upstream(checkpoint, options.outtype == "auto" and "fp8_as_q8" not in options.asked)
    elif checkpoint.derived:
        raise InputError("Upstream's --remote would read the weights as they are stored, and not merged. Leave it out.")
    folder = stage(checkpoint, scratch / "model" / name, options.trust_remote_code)
    if checkpoint.adapter:
        arguments = [str(stage_adapter(checkpoint.adapter, scratch / "adapter" / name)), f"--base={folder}"]
    else:
        arguments = [checkpoint.source.label if "remote" in options.asked else str(folder)]
        arguments += [f"--model-name={options.model_name}"] if options.model_name else []
    arguments += [*options.upstream_args, f"--outtype={options.outtype}", f"--outfile={outfile}"]
    patches = select(all_patches(options.wrapper), checkpoint, options.without)
    return Job(checkpoint, folder, tuple(arguments), tuple(patch.name for patch in patches), options)


def _plain_name(checkpoint: Checkpoint) -> str:
    strips = checkpoint.vocabulary is not None and any(token["rstrip"] for token in checkpoint.vocabulary.added)
    return harmless_name(checkpoint.model_type, strips) or "model"


def run_upstream(job: Job, tree: Path, findings: Findings, last: bool = False, label: str = "Writing") -> Outcome:
    done = total = 0

    def listen(kind: str, value: Any) -> None:
        nonlocal done, total
        if kind == "warn":
            findings.warn(value)
        elif kind == "log":
            findings.reporter.log(value)
        elif kind == "check":
            findings.record(*value)
        else:
            total, done = (total + value, done) if kind == "planned" else (total, done + value)
            findings.reporter.progress(label, min(done, total - 1), total)

    trust = job.options.trust_remote_code
    outcome: Outcome = worker.run("portkit.wrappers.run:convert", job, tree=tree, listen=listen, last=last, trust=trust)
    if total:  # an estimate, so only now is it known to be reached
        findings.reporter.progress(label, total, total)
    return outcome


def check_values(reading: Reading, artifact: Artifact) -> Artifact:
    findings, checkpoint = reading.findings.branch(artifact.checks), reading.checkpoint
    findings.ran("values")
    if faulty := next((tensor for shard in artifact.shards for tensor in shard.scan.not_finite), None):
        findings.reporter.step("Looking for the cause of a value that is not finite")
        stored = checkpoint.adapter.tensors if checkpoint.adapter else checkpoint.tensors
        cause = worker.run("portkit.checkpoint.values:explain_value", stored, faulty.name, faulty.type)
        findings.refuse(cause, "values")
        findings.raise_problems()
    return replace(artifact, checks=findings.checks)


def _warn_if_quantized_again(checkpoint: Checkpoint, outtype: str, keeps_levels: bool, findings: Findings) -> None:
    if outtype in ("auto", "f32", "f16", "bf16"):
        return
    schemes = {module.scheme for module in sources(checkpoint)}
    if outtype in CONVERTER_TYPES:
        schemes.discard("NVFP4")  # the converter keeps those weights as they are
    if keeps_levels:
        findings.warn(
            f"This checkpoint is already quantized. {outtype} keeps the values of each block that fits it, "
            "and rounds the others again."
        )
    elif schemes:
        findings.warn(
            f"This checkpoint is already quantized, and {outtype} quantizes it again, which adds error. "
            "For the best result, convert the original weights."
        )
