"""Defines `portkit.inspect`, which diagnoses a checkpoint or a GGUF without writing any output."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from portkit.checkpoint import kind
from portkit.checkpoint.ggufs import ggufs_in
from portkit.checkpoint.quantization import decoded_shapes, quantization_config, quantized_weights
from portkit.checkpoint.validation.structure import why_no_tensors
from portkit.checks import Check
from portkit.conversion import lossless, projector
from portkit.conversion.context import ConversionContext, new_context
from portkit.conversion.outtypes import memory_size
from portkit.conversion.target import Target, resolve_target
from portkit.conversion.write import dry_run
from portkit.errors import ConversionError, InputError
from portkit.events import SILENT, Reporter, WithoutWarnings
from portkit.inference.memory import Memory, planned_memory
from portkit.options import ChatOptions, Options, PathLike, ReadingOptions, SourceOptions, takes_options
from portkit.patching.registry import all_patches, select
from portkit.pipeline import stages
from portkit.pipeline.device_support import Offload, offload
from portkit.pipeline.inspecting_files import FilesInspection, inspect_files, largest_that_fits
from portkit.runtime import planner
from portkit.runtime.binaries import open_runtime
from portkit.runtime.build import build_planner
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.system.workspace import workspace
from portkit.upstream.backends import Backend
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from portkit.wrappers.job import PlannedFile

SIZED_TYPES = ("f32", "f16", "bf16", "q8_0", "q6_k", "q4_k_m")
RUN_TYPES = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "q2_k")


@dataclass(frozen=True)
class Inspection:
    source: str
    revision: str | None
    architecture: str
    parameters: int
    dtypes: dict[str, int]  # stored values by type
    quantization: str | None
    files: tuple[str, ...]
    ignored_files: tuple[str, ...]
    patches: dict[str, str]  # each with the defect that it fixes
    output_bytes: dict[str, int]  # estimates by output type
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    headers_only: bool
    checks: dict[str, Check] = field(default_factory=dict)
    device: Offload | None = None  # with `device`, if it converts
    kind: str = ""  # the kind of model, with any vision or audio tower
    memory: dict[str, Memory] = field(default_factory=dict)  # by output type, with `context` or `memory`
    choice: str | None = None  # with `memory`: the largest type that fits

    @property
    def convertible(self) -> bool:
        return not self.problems


@takes_options(SourceOptions, "base", "upstream", ReadingOptions, ChatOptions, "context")
def inspect(
    target: PathLike,
    *,
    memory: str | int | None = None,
    device: str | None = None,
    prove: bool = False,
    reporter: Reporter = SILENT,
    **options: Any,
) -> Inspection | FilesInspection:
    """Return what a checkpoint or a GGUF is, and what is wrong with it. No weights are downloaded.

    Args:
        target: A port, a checkpoint's folder or hub id, a GGUF as `verify` takes it, or a folder or hub id of GGUFs.
        memory: A size such as 8GB. The result's `choice` is then the best file or type that runs in it.
        device: A backend, such as ET, whose missing operations are to be listed.
        prove: Run a miniature of the model in llama.cpp and transformers.
        reporter: Gets the progress.
    """
    chosen = Options(verify=prove, **options)
    resolved, available = resolve_target(target, chosen), None if memory is None else memory_size(memory, "--memory")
    if not (files := [resolved.source] if resolved.is_gguf else ggufs_in(resolved.source)):
        return _inspect_checkpoint(resolved, chosen, available, device, reporter)
    if device or prove:
        raise InputError("--device and --prove are for a checkpoint. For a GGUF, `portkit verify` does both.")
    return inspect_files(resolved.label, files, open_runtime(None, reporter), chosen.context, available)


def _memory_by_type(context: ConversionContext) -> dict[str, Memory]:
    """Return what each type would take to run, from headers that llama.cpp's converter and quantizer plan."""
    runtime, headers = open_runtime(None, context.reporter), lossless.planned_headers(context)
    context.reporter.step("Asking llama.cpp for the memory of each type")
    needs = {}
    for outtype in RUN_TYPES:
        with workspace() as folder:
            planned = planner.plan(build_planner(context.reporter), headers, QuantizeSettings(outtype), folder)
        needs[outtype] = planned_memory(runtime, planned, context.options.context)
    return needs


def _inspect_checkpoint(
    resolved: Target, chosen: Options, available: int | None, device: str | None, reporter: Reporter
) -> Inspection:
    context = new_context(resolved, chosen, WithoutWarnings(reporter)).with_options(outtype="q8_0").with_flag("dry_run")
    backend, needs = Backend(ensure_tree(pin(), reporter), device) if device else None, dict[str, Memory]()
    context = replace(context, inspecting=True)
    findings, patches = context.findings, all_patches(context.options.wrapper)
    fired, plan, model_kind, offloaded = tuple[str, ...](), tuple[PlannedFile, ...](), "", None
    with ExitStack() as stack, findings.collecting():
        context, _ = stages.prepare(context, stack)
        checkpoint = context.checkpoint
        fired = tuple(patch.name for patch in select(patches, checkpoint)) if checkpoint.config else ()
        if stages.should_continue(context):
            reporter.step("Planning the conversion")
            try:
                result = dry_run(context, "q8_0")
                fired, plan = result.fired, result.plan
            except ConversionError as error:
                findings.refuse(str(error))
        if checkpoint.config and not checkpoint.unrecognised:
            written = [tensor.name for file in plan for tensor in file.tensors]
            model_kind = kind.describe_kind(kind.kind_of(checkpoint, written), kind.towers(checkpoint))
        if plan and kind.towers(checkpoint):
            projector.require_convertible(context)
        if (chosen.context or available is not None) and not findings.problems:
            if checkpoint.tensors:
                needs = _memory_by_type(replace(context.without_flags(), adapter_to_merge=None))
            else:
                findings.warn(f"The memory is unknown. {why_no_tensors(checkpoint)}")
        if backend and not findings.problems and not checkpoint.tensors:
            findings.not_run(why_no_tensors(checkpoint), "device")
        elif backend and not findings.problems:
            offloaded = offload(backend, context)
    checkpoint = context.checkpoint
    dtypes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        dtypes[tensor.dtype] += tensor.count
    schemes = sorted({module.scheme for module in quantized_weights(checkpoint)} - {"other"})
    method = quantization_config(checkpoint).get("quant_method")
    return Inspection(
        resolved.label,
        resolved.source.revision,
        checkpoint.architecture,
        sum(math.prod(shape) for shape in decoded_shapes(checkpoint).values() if shape),
        dict(dtypes.most_common()),
        " ".join(filter(None, (method, " + ".join(schemes)))) or None,
        (*checkpoint.weights, *sorted(checkpoint.files)),
        checkpoint.ignored,
        {name: patches[name].defect for name in fired},
        {name: sum(file.size(name) for file in plan) for name in SIZED_TYPES} if plan and checkpoint.tensors else {},
        tuple(findings.problems),
        tuple(findings.warnings),
        checkpoint.headers_only,
        dict(sorted(findings.checks.items())),
        offloaded,
        model_kind,
        needs,
        None if available is None else largest_that_fits(needs, available),
    )
