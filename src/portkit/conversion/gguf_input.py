"""Reads a GGUF that is to be quantized, split or joined, and plans the output's headers."""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from portkit.checkpoint import ggufs, kind
from portkit.conversion.context import ConversionContext
from portkit.conversion.outtypes import COPY, IMATRIX
from portkit.conversion.source_files import SourceFiles, blame_changed_inputs, file_statuses
from portkit.errors import InputError, format_size, list_some
from portkit.gguf_file import assembling
from portkit.gguf_file.header import GgufTensor
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.types import tensor_type
from portkit.options import FIELDS
from portkit.quantization.budget import SIZE, Size
from portkit.upstream.flags import spelled_out

SPLITTING = frozenset({"split_max_size", "split_max_tensors", "no_tensor_first_split"})
FOR_CHECKPOINTS = (
    *("merge_lora", "stream", "architecture", "pre_tokenizer", "upstream", "without", "subfolder"),
    *("model_name", "license", "chat_template", "stop_tokens"),
)
FLOATS = ("F32", "F16", "BF16")


def read_gguf(context: ConversionContext, stack: ExitStack) -> ConversionContext:
    """Return the context with the GGUF as its checkpoint."""
    options, source, label = context.options, context.target.source, context.target.label
    flags = [
        (FIELDS[name].metadata["flags"] or [spelled_out(name)])[0] for name in FOR_CHECKPOINTS if getattr(options, name)
    ]
    flags += ["--rounding gptq"] * options.uses_gptq + sorted(map(spelled_out, context.flags.names - SPLITTING))
    if flags:
        raise InputError(
            f"{flags[0]} needs a checkpoint, and {label} is a GGUF. Leave it out, or convert the source. "
            "`portkit repair` changes a GGUF's chat template and stop tokens."
        )
    statuses, model = file_statuses(source), GgufModel.read(ggufs.first_shard(source))
    require_rewritable(model)
    if kind.kind_of_file(model) in (kind.ADAPTER, kind.PROJECTOR, kind.NO_MODEL):
        raise InputError(f"{label} holds no model that runs by itself, and only those are converted. Give the model.")
    if options.outtype == "auto":
        if not source.names[1:] and not context.flags.names:
            raise InputError(
                f"{label} is a GGUF already. Give --outtype, such as q4_k_m, or `-o parts/ -- --split-max-size 5G`."
            )
        context = context.with_options(outtype=COPY)
    inputs = (SourceFiles(source, {name: source.path(name) for name in source.names}, statuses),)
    stack.enter_context(blame_changed_inputs(inputs))
    checkpoint = ggufs.as_checkpoint(source, model)
    return replace(context, source=checkpoint, checkpoint=checkpoint, inputs=inputs)


def require_rewritable(model: GgufModel) -> None:
    if model.header.byte_order != "<":
        raise InputError(f"{model.first.name} is big-endian, which portkit doesn't rewrite. Use a little-endian file.")
    for _, tensor in model.tensors.values():
        if tensor_type(tensor.type).number < 0:
            raise InputError(f"{tensor.name} is stored as {tensor.type}, which is newer than this portkit. Upgrade it.")
    if (stated := model.header.get("split.tensors.count", int)) not in (None, len(model.tensors)):
        raise InputError(
            f"{model.first.name} is a shard, and only {len(model.tensors)} of its {stated} tensors were found. "
            "Put its shards in one folder, with their names such as NAME-00001-of-00002.gguf."
        )


def require_unquantized(context: ConversionContext, outtype: str) -> None:
    """Refuse to round weights a second time. Types that hold a source's own values, such as MXFP4, don't count."""
    assert context.checkpoint.gguf
    kinds = {tensor.type for _, tensor in context.checkpoint.gguf.tensors.values()}
    lossy = sorted(each for each in kinds if each not in FLOATS and not tensor_type(each).is_lossless)
    if lossy and outtype not in (COPY, IMATRIX) and not context.options.allow_requantize:
        raise InputError(
            f"{context.target.label} is already quantized ({list_some(lossy)}), and quantizing it again adds error. "
            "Start from a 16- or 32-bit file or from the checkpoint, or give --allow-requantize."
        )


def joined_header(model: GgufModel) -> bytes:
    return assembling.assemble(model.stored_metadata(), [tensor for _, tensor in model.tensors.values()])


def split_header(header: bytes, words: Sequence[str]) -> list[bytes]:
    """Return the headers of the shards that the converter's flags for splitting ask for. No shard exceeds the size."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--split-max-size", default="0")
    parser.add_argument("--split-max-tensors", type=int, default=0)
    parser.add_argument("--no-tensor-first-split", action="store_true")
    limits = parser.parse_known_args(words)[0]
    if not SIZE.fullmatch(limits.split_max_size):
        raise InputError(f"--split-max-size is {limits.split_max_size}. Give a size such as 5G.")
    most, entries = Size.parse(limits.split_max_size).in_bytes(0), assembling.entries_of(header)
    groups: list[list[GgufTensor]] = [[] for _ in range(1 + limits.no_tensor_first_split)]
    size = assembling.SHARD_BYTES + sum(map(len, entries.values())) * (not limits.no_tensor_first_split)
    for tensor in assembling.parse(header).tensors:
        added = tensor.nbytes + len(tensor.name.encode(errors="replace")) + 56 + assembling.ALIGNMENT  # with its entry
        if most and max(size, assembling.SHARD_BYTES + added) > most:
            what = "The metadata" if size > most else tensor.name
            raise InputError(f"{what} alone takes more than {format_size(most)}. Raise --split-max-size.")
        if (most and size + added > most) or len(groups[-1]) == limits.split_max_tensors > 0:
            groups.append([])
            size = assembling.SHARD_BYTES
        groups[-1].append(tensor)
        size += added
    return assembling.assemble_shards(entries, groups) if groups[1:] else [header]


def splitting_overhead(context: ConversionContext) -> int:
    """Return at most how many bytes splitting adds to a file that is made from a GGUF."""
    model = context.checkpoint.gguf
    return assembling.SHARD_BYTES * (len(model.tensors) + 1) if model and context.flags.names else 0
