"""Defines the public functions `convert` and `convert_lora`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from portkit.checkpoint.source import open_source
from portkit.conversion.context import new_context, parse_flags
from portkit.conversion.locked import with_lock
from portkit.conversion.outtypes import with_output_type
from portkit.conversion.port import Port, find_port
from portkit.conversion.target import Target, resolve_target
from portkit.errors import InputError
from portkit.events import SILENT, Reporter
from portkit.options import (
    AdapterOptions,
    ChatOptions,
    ConverterOptions,
    ModelOptions,
    Options,
    OutputOptions,
    PathLike,
    ProofOptions,
    QuantizationOptions,
    ReadingOptions,
    SourceOptions,
    takes_options,
)
from portkit.pipeline import stages
from portkit.pipeline.result import Conversion
from portkit.system import worker
from portkit.system.worker import Worker
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import full_commit

if TYPE_CHECKING:
    from portkit.wrappers import vendor
else:
    vendor = worker.module("portkit.wrappers.vendor")


@takes_options(
    OutputOptions,
    SourceOptions,
    ModelOptions,
    AdapterOptions,
    ChatOptions,
    QuantizationOptions,
    ProofOptions,
    ReadingOptions,
    ConverterOptions,
)
def convert(target: PathLike, *, reporter: Reporter = SILENT, **options: Any) -> Conversion:
    """Write a GGUF from a port, a checkpoint folder or a hub id, and return what was written.

    It raises InputError for bad input or a refused checkpoint, and ConversionError if the conversion or a check fails.

    Args:
        target: A port's name, a port's folder, or a checkpoint's folder or hub id. An adapter is merged into its base.
        reporter: Gets the progress and the warnings.
    """
    chosen = with_output_type(Options(**options))
    if chosen.wrapper and (chosen.wrapper.parent / "port.toml").exists():  # a port's wrapper was run by its path
        port, source = Port.read(chosen.wrapper.parent), chosen.source or target or None
        resolved = resolve_target(port, replace(chosen, source=source))
    elif target:
        resolved = resolve_target(target, chosen)
    else:
        raise InputError("Say what to convert: a port's name, a port folder, a checkpoint folder or a hub id.")
    return stages.run(with_lock(new_context(resolved, chosen, reporter), chosen))


@takes_options(
    AdapterOptions,
    OutputOptions,
    "revision",
    "subfolder",
    "verify",
    "runtime",
    "skip_checks",
    "trust_remote_code",
    ConverterOptions,
)
def convert_lora(adapter: PathLike, *, reporter: Reporter = SILENT, **options: Any) -> Conversion:
    """Write a GGUF adapter from a PEFT LoRA, in f32 unless `outtype` says otherwise, and return what was written.

    Args:
        adapter: The adapter's folder or hub id.
        reporter: Gets the progress and the warnings.
    """
    chosen = with_output_type(Options(**options))
    if not chosen.outtype and chosen.wrapper and (port := find_port(chosen.wrapper.parent, named=True)):
        chosen = replace(chosen, outtype=port.settings.outtype.lower())
    target = Target(open_source(adapter, chosen.revision, chosen.subfolder), is_adapter=True)
    return stages.run(new_context(target, chosen, reporter))


def supported_models(options: Options, reporter: Reporter) -> list[str]:
    """Return the converter's list of architectures if its --print-supported-models was given, and else nothing."""
    if "print_supported_models" not in parse_flags(options.with_own_flags_from_upstream_args(), reporter):
        return []
    return Worker(ensure_tree(full_commit(options.upstream), reporter)).run(vendor.supported_models)
