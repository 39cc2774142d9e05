"""Defines `portkit.inspect`, which diagnoses a conversion without writing any output."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from portkit.checkpoint import kind
from portkit.checkpoint.quantization import decoded_shapes, quantization_config, quantized_weights
from portkit.checkpoint.validation.structure import why_no_tensors
from portkit.checks import Check
from portkit.conversion import projector
from portkit.conversion.context import new_context
from portkit.conversion.target import resolve_target
from portkit.conversion.write import dry_run
from portkit.errors import ConversionError
from portkit.events import SILENT, Reporter, WithoutWarnings
from portkit.options import ChatOptions, Options, PathLike, ReadingOptions, SourceOptions, takes_options
from portkit.patching.registry import all_patches, select
from portkit.pipeline import stages
from portkit.pipeline.device_support import Offload, offload
from portkit.upstream.backends import Backend
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from portkit.wrappers.job import PlannedFile

SIZED_TYPES = ("f32", "f16", "bf16", "q8_0", "q6_k", "q4_k_m")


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

    @property
    def convertible(self) -> bool:
        return not self.problems


@takes_options(SourceOptions, "base", "upstream", ReadingOptions, ChatOptions)
def inspect(
    target: PathLike, *, device: str | None = None, prove: bool = False, reporter: Reporter = SILENT, **options: Any
) -> Inspection:
    """Return what a checkpoint is, what is wrong with it and which patches it gets. No weights are downloaded.

    Args:
        target: A port's name, a port's folder, a checkpoint's folder or a hub id.
        device: A backend, such as ET, whose missing operations are to be listed.
        prove: Run a miniature of the model in llama.cpp and transformers.
        reporter: Gets the progress.
    """
    chosen = Options(verify=prove, **options)
    resolved = resolve_target(target, chosen)
    context = new_context(resolved, chosen, WithoutWarnings(reporter)).with_options(outtype="q8_0").with_flag("dry_run")
    context, backend = (
        replace(context, inspecting=True),
        Backend(ensure_tree(pin(), reporter), device) if device else None,
    )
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
    )
