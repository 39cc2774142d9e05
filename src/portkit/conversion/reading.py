"""Runs a conversion's first stage: checks the options, reads the source, and collects its problems."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.hub.listing import listing
from portkit.checkpoint.mlx import in_transformers_layout
from portkit.checkpoint.model_files import model_files
from portkit.checkpoint.read import read_adapter, read_settings, with_weights
from portkit.checkpoint.validation.structure import check_settings, check_tensors
from portkit.checks import WITHOUT_PROOF, Findings
from portkit.conversion.adapters import read_with_base
from portkit.conversion.architecture import choose_class
from portkit.conversion.chat_format import with_chat_changes
from portkit.conversion.context import ConversionContext
from portkit.conversion.gguf_input import read_gguf
from portkit.conversion.naming import model_name, with_card_fields
from portkit.conversion.outtypes import (
    ADAPTER_TYPES,
    check_quantization_options,
    check_type,
    is_fitted,
    measures_imatrix,
)
from portkit.conversion.port import builtin_ports
from portkit.conversion.provable import check_provable
from portkit.conversion.source_files import SourceFiles, blame_changed_inputs, file_statuses
from portkit.conversion.trainer_layouts import with_context_length, without_wrapper_class
from portkit.conversion.two_step import takes_two_steps
from portkit.errors import InputError
from portkit.patching.registry import all_patches, check_names
from portkit.system import worker
from portkit.system.workspace import workspace
from portkit.upstream.flags import PARTS


def read_source(context: ConversionContext, stack: ExitStack) -> ConversionContext:
    """Return the context with its checkpoint. The checkpoint's problems are left in the context's findings."""
    target, findings = context.target, context.findings
    worker.prepare(context.tree)
    context = context.with_options(outtype=context.options.outtype or ("f32" if target.is_adapter else "auto"))
    options, scratch = context.options, stack.enter_context(workspace())
    if not context.inspecting:
        _check_options(context)
    context.reporter.step(f"Reading {target.label}")
    if target.is_gguf:
        return read_gguf(context, stack)
    statuses = file_statuses(target.source, target.merged)
    context = with_adapter_to_merge(context)
    if target.is_adapter:
        checkpoint = read_with_base(target.source, options, findings, scratch)
    else:
        headers_only = scratch if context.inspecting or "remote" in context.flags else None
        stream, check = scratch if options.stream else None, partial(check_provable, context)
        checkpoint = read_checkpoint(context, headers_only=headers_only, stream=stream, before_weights=check)
        checkpoint = with_card_fields(context, checkpoint)
        context = context.with_options(model_name=model_name(context, checkpoint))
    context = replace(context, source=checkpoint, checkpoint=checkpoint)
    if findings.problems or context.inspecting:
        return context
    adapters = filter(None, (context.adapter_to_merge, checkpoint.adapter))
    inputs = (
        SourceFiles(checkpoint.source, model_files(checkpoint), statuses, checkpoint.streamed),
        *(SourceFiles(adapter.source, adapter.files, statuses) for adapter in adapters),
    )
    stack.enter_context(blame_changed_inputs(inputs))
    return replace(context, inputs=inputs)


def with_adapter_to_merge(context: ConversionContext) -> ConversionContext:
    merged = context.target.merged
    return replace(context, adapter_to_merge=read_adapter(merged, context.findings) if merged else None)


def read_checkpoint(
    context: ConversionContext,
    *,
    headers_only: Path | None = None,
    stream: Path | None = None,
    before_weights: Callable[[Checkpoint], None] = lambda _: None,
    must_convert: bool = True,
    for_sizes: bool = False,
) -> Checkpoint:
    """Read the target's checkpoint. With a folder for `headers_only` or `stream`, a hub id's weights aren't stored.

    `for_sizes` leaves out the chat changes, which take a worker.
    """
    target, options, findings = context.target, context.options, context.findings
    if target.is_gguf:
        raise InputError(f"{target.label} is a GGUF, and this needs the checkpoint. Give its folder or hub id.")
    mistral = "mistral_format" in context.flags
    config = "params.json" if mistral else "config.json"
    runs_other_code = bool(
        options.upstream
        or (options.wrapper and options.wrapper.parent not in map(Path.resolve, builtin_ports().values()))
    )
    checkpoint = read_settings(
        target.source, findings, code=options.trust_remote_code, config=config, unforeseen=runs_other_code
    )
    check_settings(checkpoint, findings, context.adapter_to_merge)
    family = checkpoint.model_type
    if mistral and "vocab_only" not in context.flags:
        checkpoint = with_context_length(checkpoint, findings)
    elif not (mistral or findings.problems or checkpoint.unrecognised):
        if not (options.wrapper or options.upstream or options.architecture):  # they may know other classes
            checkpoint = without_wrapper_class(checkpoint, findings)
        checkpoint = choose_class(context, checkpoint, must_convert) if "mmproj" not in context.flags else checkpoint
    if target.port and checkpoint.config and not family.startswith(target.port.settings.family):
        findings.refuse(
            f"The port {target.port.name} is for {target.port.settings.family} models, and {target.source.label} is "
            f"{family or 'of no stated model_type'}. Convert it without the port."
        )
    before_weights(checkpoint)
    if "vocab_only" in context.flags:
        findings.not_run("With --vocab-only no weights are read.", "quantization", "tokenizer", "shapes")
    else:
        checkpoint = _with_checked_weights(checkpoint, findings, headers_only, stream, mistral)
    if findings.problems or for_sizes:
        return checkpoint
    return with_chat_changes(context, checkpoint, announce=must_convert)


def _with_checked_weights(
    checkpoint: Checkpoint, findings: Findings, headers_only: Path | None, stream: Path | None, mistral: bool
) -> Checkpoint:
    problem_count = len(findings.problems)
    checkpoint = with_weights(checkpoint, findings, headers_only=headers_only, stream=stream, mistral=mistral)
    if len(findings.problems) == problem_count:
        check_tensors(checkpoint, findings)
    if len(findings.problems) == problem_count:
        with findings.collecting():
            checkpoint = in_transformers_layout(checkpoint)
    return checkpoint


def _check_options(context: ConversionContext) -> None:
    options, flags, source = context.options, context.flags, context.target.source
    check_names(options.without, all_patches(options.wrapper))
    if context.target.is_adapter and options.outtype not in ADAPTER_TYPES:
        raise InputError(f"{options.outtype} is not a type for adapters. --outtype takes: {', '.join(ADAPTER_TYPES)}.")
    if options.fit_memory is None and options.fit_kl is None:
        check_type(str(options.outtype), context.reporter)
    if flags.first("base", "base_model_id"):
        raise InputError("Give the base with portkit's own --base, before the `--`. It takes a hub id too.")
    if "remote" in flags and (not source.repo or source.subfolder or source.revision != listing(source.repo, None)[0]):
        raise InputError(
            "Upstream's --remote reads the main branch of a hub id. Give one, with no revision or subfolder."
        )
    if options.strict and "dry_run" in flags:
        raise InputError("With --dry-run there is no file for --strict to prove. Leave one out.")
    unrunnable = flags.first(*(each for each in PARTS if each != "vocab_only"), "remote", "bigendian")
    if options.verify and unrunnable and not context.target.is_adapter:
        raise InputError(f"With {unrunnable} there is no whole model that can be run here. {WITHOUT_PROOF}")
    check_quantization_options((str(options.outtype),), options, flags)
    if options.stream:
        _check_stream(context)


def _check_stream(context: ConversionContext) -> None:
    options, source, outtype = context.options, context.target.source, str(context.options.outtype)
    if not source.repo:
        raise InputError(f"--stream is for hub ids, and {source.label} is a folder. Leave it out.")
    needs_weights = {
        "--rounding gptq": options.uses_gptq,
        "Measuring an imatrix": measures_imatrix((outtype,), options),
        "--fit": is_fitted(outtype) and not context.locked.plan,
        str(flag := context.flags.first("use_temp_file", "remote")): flag,
        "Running llama-quantize": takes_two_steps(context, outtype)
        and not context.flags.first("dry_run", "vocab_only"),
    }
    if feature := next(filter(needs_weights.get, needs_weights), None):
        raise InputError(f"{feature} needs the weights or a copy of them, and --stream stores none. Leave one out.")
