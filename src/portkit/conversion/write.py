"""Runs llama.cpp's converter in a worker to write the output, and reports its warnings and progress."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.quantization import for_upstream, lossless_type, quantized_weights
from portkit.checkpoint.staging import stage, stage_adapter
from portkit.checkpoint.stand_in import as_stand_in
from portkit.checks import Findings
from portkit.conversion.artifact import Artifact, Shard
from portkit.conversion.context import ConversionContext
from portkit.conversion.destination import as_template
from portkit.conversion.manifest import Quantizer
from portkit.conversion.naming import harmless_name
from portkit.conversion.outtypes import CONVERTER_TYPES, NEED_IMATRIX, is_converter_type
from portkit.conversion.two_step import quantizer_runtime, run_llama_quantize, takes_two_steps
from portkit.errors import InputError, format_size
from portkit.gguf_file.imatrix import ImatrixFile
from portkit.gguf_file.types import tensor_type
from portkit.patching.claims import check_wrapper_patches
from portkit.patching.registry import all_patches, select
from portkit.runtime.build import build_planner
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.system import worker
from portkit.system.machine import file_sha256
from portkit.system.worker import Worker
from portkit.system.workspace import workspace
from portkit.upstream.flags import PARTS
from portkit.upstream.tree import pin
from portkit.wrappers.job import PART, Consumer, ConverterJob, ConverterResult, Quantizing

if TYPE_CHECKING:
    from portkit.checkpoint.validation import weight_values
    from portkit.wrappers import run
else:
    weight_values = worker.module("portkit.checkpoint.validation.weight_values")
    run = worker.module("portkit.wrappers.run")

MOST_DRAFT_LAYERS = 16
DRAFT_TYPE = "q4_k"  # for a draft (MTP) layer that the imatrix lacks, in a mix whose own types need one


def write(
    context: ConversionContext, artifact: Artifact, last: bool = False, consumer: Consumer[Any] | None = None
) -> Artifact:
    """Write the artifact's files into its workspace. `last` says that no other worker job is expected.

    `consumer` reads the tensors as they are written, unless the converter has to write them by itself.
    """
    options, checkpoint, outtype = context.options, context.checkpoint, artifact.outtype
    findings, two_steps = context.findings.branch(), takes_two_steps(context, outtype)
    has_own_levels = keeps_levels(context, outtype)
    _warn_if_quantized_again(checkpoint, outtype, has_own_levels, findings)
    if two_steps and "dry_run" not in context.flags:
        quantizer_runtime(context)  # fail before the slow conversion if the runtime is unavailable
    name = "lossless.gguf" if two_steps else artifact.template or as_template(artifact.destination.name)
    with workspace() as scratch:
        job = make_job(context, _converter_type(context, outtype), scratch, artifact.folder / name, context.target.name)
        job = replace(job, then_type=outtype if two_steps else None, adapted=context.adapted)
        if consumer and not two_steps and _allows_any_order(job):
            job = replace(job, consumer=consumer)
        if not is_converter_type(outtype, options):
            artifact, settings = with_quantize_settings(artifact, context, scratch)
            if not two_steps:
                artifact = replace(artifact, quantizer=Quantizer(commit=pin(), kept_levels=has_own_levels))
                quantizing = Quantizing(
                    settings, build_planner(context.reporter), has_own_levels, artifact.stored_blocks
                )
                job = replace(job, quantizing=quantizing)
        findings.reporter.step("Checking the checkpoint and starting llama.cpp's converter")
        label = "Writing and comparing" if job.consumer else "Writing"
        result = run_converter(replace(context, findings=findings), job, last, label)
        tensors = tuple(tensor.name for file in result.plan for tensor in file.tensors)
        artifact = replace(
            artifact, tensors=tensors, patches=result.fired, checks=findings.checks, opened=result.opened
        )
        if not result.scans:
            planned = [
                f"{file.path.name.removesuffix(PART)}: {len(file.tensors)} tensors, about {format_size(file.size())}"
                for file in result.plan
            ]
            return replace(artifact, printed=(*result.printed, *planned))
        if options.wrapper and not context.flags.first(*PARTS):
            check_wrapper_patches(options.wrapper, result.fired, options.without, findings)
        shards = tuple(Shard(file.path, scan) for file, scan in zip(result.plan, result.scans, strict=True))
        artifact = _check_values(context, replace(artifact, shards=shards, consumed=result.consumed))
        return _check_values(context, run_llama_quantize(context, artifact, settings)) if two_steps else artifact


def keeps_levels(context: ConversionContext, outtype: str) -> bool:
    """Return whether the output holds a 4-bit source's own values, where they fit its blocks."""
    can_hold = tensor_type(outtype.upper()).holds_source_levels and not takes_two_steps(context, outtype)
    has_levels = can_hold and any(module.has_few_levels for module in quantized_weights(context.checkpoint))
    return context.locked.keeps_levels and has_levels


def _allows_any_order(job: ConverterJob) -> bool:
    """Return whether the tensors stay lazy until they are written, and no patch takes part in the writing."""
    patches = all_patches(job.options.wrapper)
    hooks_the_writer = any("write_tensors_to_file" in target for name in job.patches for target in patches[name].hooks)
    return not hooks_the_writer and not job.flags.first("no_lazy", "use_temp_file", "bigendian")


def _converter_type(context: ConversionContext, outtype: str) -> str:
    """Return the type to ask the converter for. The quantizer's types are made from a lossless conversion."""
    return outtype if is_converter_type(outtype, context.options) else lossless_type(context.checkpoint)


def dry_run(context: ConversionContext, outtype: str, name: str = "planned.gguf") -> ConverterResult:
    """Have the converter plan its files, with all of its checks, and write nothing."""
    context = context.with_flag("dry_run")
    with workspace() as scratch:
        return run_converter(context, make_job(context, outtype, scratch, scratch / "out" / name, context.target.name))


def with_separate_findings(context: ConversionContext) -> ConversionContext:
    """Return the context with separate findings, so that the user doesn't see the same warnings and results twice."""
    return replace(context, findings=Findings(context.options.skip_checks))


def guess_auto_type(context: ConversionContext) -> str:
    """Return the type that the converter chooses for `auto`."""
    plan = dry_run(with_separate_findings(context), "auto").plan
    return "bf16" if any(tensor.type == "BF16" for file in plan for tensor in file.tensors) else "f16"


def planned_names(context: ConversionContext, artifact: Artifact) -> list[str]:
    """Return the names that the converter will give an output's files. It chooses the shards, and fills a template."""
    name = artifact.template or as_template(artifact.destination.name)
    plan = dry_run(with_separate_findings(context), _converter_type(context, artifact.outtype), name).plan
    return [file.path.name.removesuffix(PART) for file in plan]


def with_quantize_settings(
    artifact: Artifact, context: ConversionContext, folder: Path
) -> tuple[Artifact, QuantizeSettings]:
    """Return llama-quantize's settings. The imatrix is copied, so that its hash matches what was read."""
    options = context.options
    mix, types = (artifact.plan.mix, artifact.plan.types) if artifact.plan else (artifact.outtype, {})
    if not options.imatrix:
        return artifact, QuantizeSettings(mix, None, options.type_flags, types)
    given = Path(shutil.copyfile(options.imatrix, folder / "imatrix.given"))
    imatrix, flags = ImatrixFile.read(given), options.type_flags
    copy = imatrix.for_quantizer(folder / "imatrix.copy")
    if mix.lower() in NEED_IMATRIX and type(depth := context.checkpoint.settings.get("num_hidden_layers")) is int:
        drafts = (n for n in range(depth, depth + MOST_DRAFT_LAYERS) if not imatrix.has_layer(n))
        flags += ("--tensor-type", rf"^blk\.({'|'.join(map(str, drafts))})\.={DRAFT_TYPE}")
    return replace(artifact, imatrix_sha256=file_sha256(given)), QuantizeSettings(mix, copy, flags, types)


def make_job(
    context: ConversionContext, outtype: str, scratch: Path, outfile: Path, name: str | None = None
) -> ConverterJob:
    """Stage the context's checkpoint in `scratch`, and select its patches."""
    checkpoint, options, flags = context.checkpoint, context.options, context.flags
    # The converter makes the model's name out of the folder's, so the folder gets one that depends on no path.
    name = name or harmless_name(checkpoint.model_type, checkpoint) or "model"
    name = re.sub(r"[^\w.-]|^\.", "-", name, flags=re.ASCII)[:200]
    if "remote" not in flags:
        checkpoint = for_upstream(checkpoint, outtype == "auto" and "fp8_as_q8" not in flags)
    checkpoint = as_stand_in(replace(checkpoint, stand_in=context.source.stand_in))
    if "remote" in flags and checkpoint.derived:
        raise InputError("Upstream's --remote would read the weights as they are stored, and not merged. Leave it out.")
    folder = stage(checkpoint, scratch / "model" / name, options.trust_remote_code)
    if checkpoint.adapter:
        arguments = [str(stage_adapter(checkpoint.adapter, scratch / "adapter" / name)), f"--base={folder}"]
    else:
        arguments = [checkpoint.source.label if "remote" in flags else str(folder)]
        arguments += [f"--model-name={options.model_name}"] if options.model_name else []
    arguments += [*options.upstream_args, f"--outtype={outtype}", f"--outfile={outfile}"]
    patches = tuple(patch.name for patch in select(all_patches(options.wrapper), checkpoint, options.without))
    return ConverterJob(checkpoint, folder, tuple(arguments), patches, options, flags, context.largest_file)


def run_converter(
    context: ConversionContext, job: ConverterJob, last: bool = False, label: str = "Writing"
) -> ConverterResult:
    with reporting_worker(context, label, last) as converter:
        return converter.run(run.convert, job)


@contextmanager
def reporting_worker(context: ConversionContext, label: str, last: bool = False) -> Iterator[Worker]:
    """Yield a worker whose job passes its warnings, checks and progress on to the context's findings."""
    findings, done, total = context.findings, 0, 0

    def listen(kind: str, value: Any) -> None:
        nonlocal done, total
        if kind == "warn":
            findings.warn(value)
        elif kind == "log":
            findings.reporter.log(value)
        elif kind == "check":
            findings.record(value)
        else:
            total, done = (total + value, done) if kind == "planned" else (total, done + value)
            findings.reporter.progress(label, min(done, total - 1), total)

    yield context.worker(listen, last)
    if total:  # the total is an estimate, so 100% is reported only at the end
        findings.reporter.progress(label, total, total)


def _check_values(context: ConversionContext, artifact: Artifact) -> Artifact:
    findings, checkpoint = context.findings.branch(artifact.checks), context.checkpoint
    findings.ran("values")
    if faulty := next((tensor for shard in artifact.shards for tensor in shard.scan.not_finite), None):
        findings.reporter.step("Looking for the cause of a value that is not finite")
        stored = checkpoint.adapter.tensors if checkpoint.adapter else checkpoint.tensors
        cause = Worker().run(weight_values.explain_value, stored, faulty.name, faulty.type)
        findings.refuse(cause, "values")
        findings.raise_problems()
    return replace(artifact, checks=findings.checks)


def _warn_if_quantized_again(checkpoint: Checkpoint, outtype: str, keeps_levels: bool, findings: Findings) -> None:
    if outtype in ("auto", "f32", "f16", "bf16"):
        return
    schemes = {module.scheme for module in quantized_weights(checkpoint)}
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
