"""Defines `portkit.repair`, which gives a GGUF its source's metadata and keeps its tensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.checkpoint.ggufs import first_shard, require_gguf
from portkit.checks import FAILED, NOT_RUN
from portkit.conversion.context import ConversionContext, new_context
from portkit.conversion.destination import check_destination, destination, prepare_folder
from portkit.conversion.gguf_input import require_rewritable
from portkit.conversion.lossless import planned_headers
from portkit.conversion.manifest import SUFFIX
from portkit.conversion.replacing import Folder, read_manifest, require_replaceable
from portkit.conversion.target import resolve_target
from portkit.errors import ConversionError, InputError, list_some
from portkit.events import SILENT, Reporter
from portkit.gguf_file import assembling
from portkit.gguf_file.diff import describe_difference, format_value
from portkit.gguf_file.header import Header, read_header, shard_names, shards, whole_name
from portkit.gguf_file.model import GgufModel, same_shape
from portkit.options import ChatOptions, Options, PathLike, takes_options
from portkit.pipeline.verifying import read_for_comparing, read_without_weights
from portkit.runtime.binaries import open_runtime
from portkit.system.machine import require_disk
from portkit.system.workspace import move_into_place, workspace
from portkit.verification.reference import from_source
from portkit.verification.report import Report
from portkit.verification.run_checks import verify_file, verify_header
from portkit.verification.tensors import are_equal, without_drafts

ARCHITECTURE = "general.architecture"
IN_THE_WEIGHTS = "No metadata can mend that. Convert the source again, or check that --source is the right model."


@dataclass(frozen=True)
class Repair:
    files: tuple[Path, ...]
    changes: dict[str, str]  # by metadata key
    report: Report


@takes_options("revision", "subfolder", ChatOptions, "overwrite", "architecture", "trust_remote_code")
def repair(
    gguf: PathLike,
    *,
    source: PathLike,
    outfile: PathLike,
    header_only: bool = False,
    reporter: Reporter = SILENT,
    **options: Any,
) -> Repair:
    """Write a copy of a GGUF with its source's tokenizer, chat template and settings, and keep it if it is proven.

    Args:
        gguf: The file, or the first of its shards, whoever made it. On the hub: owner/repo:Q4_K_M.
        source: The source model's folder or hub id.
        outfile: The copy's name. It is split as the file is.
        header_only: Check only the copy's header, which needs none of the source's weights.
        reporter: Gets the progress and the warnings.
    """
    chosen, file = Options(**options), require_gguf(gguf)
    context, runtime = new_context(resolve_target(source, chosen), chosen, reporter), open_runtime(None, reporter)
    model = GgufModel.read(first_shard(file))
    require_rewritable(model)
    paths = _output_paths(context, model, str(outfile))
    with workspace() as scratch, workspace(paths[0].parent) as folder:
        context = read_without_weights(context, scratch) if header_only else read_for_comparing(context)
        expected = planned_headers(context)[0]
        _require_same_layout(model, right := assembling.parse(expected))
        entries, changes = _mended(model, right, assembling.entries_of(expected))
        require_disk(folder, model.weight_bytes)
        copy = _write_copy(model, entries, [folder / path.name for path in paths], reporter)
        if header_only:
            report = verify_header(copy, runtime, from_source(context), right)
        else:
            report = verify_file(copy.first, runtime, from_source(context), chosen)
        if not report.passed:
            raise _not_mended(report)
        move_into_place(folder, {path.name: path.name for path in paths}, entry=paths[0].name if paths[1:] else None)
    if read_manifest(Folder(paths[0].parent), whole := whole_name(paths[0].name)):  # of the file that was replaced
        paths[0].with_name(whole + SUFFIX).unlink()
    return Repair(tuple(paths), changes, report)


def _output_paths(context: ConversionContext, model: GgufModel, outfile: str) -> list[Path]:
    inputs, whole = shards(model.first), destination(outfile, whole_name(model.first.name))
    whole = whole.with_name(whole_name(whole.name))
    is_named = whole.name == Path(outfile).name
    paths = [whole.with_name(name) for name in shard_names(whole.name, len(inputs))]
    sources = [
        path
        for each in (context.target.source, context.target.merged)
        if each and each.folder
        for path in map(each.path, each.names)
        if path.suffix != ".gguf"
    ]
    for path in paths:
        check_destination(path, context)
        if path.exists() and any(each.exists() and path.samefile(each) for each in (*inputs, *sources)):
            raise InputError(f"The output {path} is one of the inputs. Choose another --outfile.")
    prepare_folder(whole.parent)
    if not context.options.overwrite:
        require_replaceable(Folder(whole.parent), whole.name, [path.name for path in paths], named_by_user=is_named)
    return paths


def _require_same_layout(model: GgufModel, right: Header) -> None:
    if (own := model.header.metadata.get(ARCHITECTURE)) != right.metadata[ARCHITECTURE]:
        raise ConversionError(
            f"The file is a {own} model, and the source a {right.metadata[ARCHITECTURE]}. {IN_THE_WEIGHTS}"
        )
    for tensor in right.tensors:
        if tensor.name in model.tensors and not same_shape(stored := model.tensors[tensor.name][1], tensor):
            raise ConversionError(
                f"{tensor.name} is {list(stored.shape)}, and the source's {list(tensor.shape)}. {IN_THE_WEIGHTS}"
            )


def _mended(
    model: GgufModel, right: Header, right_entries: dict[str, bytes]
) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return the metadata's entries with the source's tokenizer and settings, and a description of each change."""
    entries, changes, architecture = model.stored_metadata(), {}, right.metadata[ARCHITECTURE]
    old, new = without_drafts(model.header.metadata), without_drafts(right.metadata)  # a file may omit draft layers
    for key in {**old, **new}:
        if not key.startswith(("tokenizer.", f"{architecture}.")) or key.endswith(".nextn_predict_layers"):
            continue
        is_same_type = model.header.value_types.get(key) == right.value_types.get(key)
        if key not in new:
            changes[key] = f"removed; it was {format_value(old[key])}"
            del entries[key]
        elif key not in old:
            changes[key], entries[key] = f"added: {format_value(new[key])}", right_entries[key]
        elif not are_equal(old[key], new[key]):
            changes[key], entries[key] = describe_difference(new[key], old[key], "in place of"), right_entries[key]
        elif not is_same_type and isinstance(old[key], list) == isinstance(new[key], list):
            changes[key], entries[key] = "stored in the type that llama.cpp reads", right_entries[key]
    return entries, changes


def _write_copy(model: GgufModel, entries: dict[str, bytes], paths: list[Path], reporter: Reporter) -> GgufModel:
    headers = assembling.assemble_shards(entries, [read_header(path).tensors for path in shards(model.first)])
    assembling.write_headers(headers, paths)
    copy, done = GgufModel.read(paths[0]), 0
    for name, (path, tensor) in copy.tensors.items():
        with path.open("r+b") as file:
            file.seek(tensor.offset)
            file.writelines(model.pieces(name))
        reporter.progress("Copying the tensors", done := done + tensor.nbytes, copy.weight_bytes)
    return copy


def _not_mended(report: Report) -> ConversionError:
    if differing := report["tensors"].figures.get("differ"):
        names = list_some((f"{name} ({fault})" for name, fault in differing.items()), 6)
        return ConversionError(f"The fault is in the weights: {names}. {IN_THE_WEIGHTS}")
    return ConversionError(
        f"Even with the source's metadata, it doesn't pass.\n{report.summary(FAILED) or report.summary(NOT_RUN)}"
    )
