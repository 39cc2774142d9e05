"""The tensors and metadata checks: a file against its source's lossless conversion, which streams past unstored."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from portkit.checks import FAILED, NOT_RUN, PASSED, Check
from portkit.conversion import lossless
from portkit.conversion.context import ConversionContext
from portkit.errors import list_some
from portkit.gguf_file.diff import contrast
from portkit.gguf_file.header import GgufTensor, parse_header
from portkit.gguf_file.model import GgufModel, decode, piece_sizes, same_shape
from portkit.gguf_file.scan import Stream
from portkit.gguf_file.types import tensor_type
from portkit.verification.f32_copy import F32Copy
from portkit.verification.tokens import STOP_SLOTS

# Descriptions, and values of which several are right, so that the tokens and chat checks go by their effect.
UNHELD = (
    "general.",
    "quantize.",
    "split.",
    "tokenizer.ggml.pre",
    "tokenizer.chat_template",
    "tokenizer.ggml.padding_token_id",
    *STOP_SLOTS,
)
CONTROL = 3  # the type of a special token


@dataclass
class Comparison:
    metadata: dict[str, Any] = field(default_factory=dict)
    compared: dict[str, GgufTensor] = field(default_factory=dict)  # the lossless tensor for each of the file's
    faults: dict[str, str] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)  # lossless tensors that the file doesn't have so
    worst: float = 0


def _counterparts(tensor: GgufTensor, own: set[str] | None, model: GgufModel) -> list[str]:
    """The file's tensors that should hold these values. `own` are the lossless names, unless it is split."""
    names, scale = [tensor.name], tensor.name.removesuffix("weight") + "scale"
    if own and (scale in own) != (scale in model.tensors):  # one has it multiplied in
        return []
    if own and tensor.name == "token_embd.weight" and "output.weight" not in own:
        names.append("output.weight")  # older converters store a tied head twice
    return [name for name in names if name in model.tensors and same_shape(model.tensors[name][1], tensor)]


def _compare(model: GgufModel, widened: F32Copy | None, chunks: Iterator[memoryview]) -> Comparison:
    from portkit.verification.row_errors import RowErrors

    stream = Stream(chunks)
    header = parse_header(stream.read, "The lossless conversion")
    own = None if "split.count" in header.metadata else {tensor.name for tensor in header.tensors}
    result = Comparison(header.metadata)
    guided = any(key.startswith("quantize.imatrix") for key in model.header.metadata)
    for tensor in sorted(header.tensors, key=lambda tensor: tensor.offset):
        stream.read(tensor.offset - stream.position)
        stored = {name: model.tensors[name][1] for name in _counterparts(tensor, own, model)}
        rows = {name: RowErrors(each.type, guided) for name, each in stored.items()}
        pieces = {name: model.pieces(name) for name in stored}
        with ExitStack() as stack:
            copies = [stack.enter_context(widened.writing(name)) for name in stored] if widened else []
            for count in piece_sizes(tensor):
                wanted = decode(data := stream.read(count), tensor)
                for name in stored:
                    rows[name].add(decode(next(pieces[name]), stored[name]), wanted, tensor.type)
                for copy in copies:
                    copy.write(data if tensor_type(tensor.type).is_integer else wanted)
        result.unmatched += [] if stored else [tensor.name]
        result.compared |= dict.fromkeys(stored, tensor)
        result.faults |= {name: f"{each.kind}, {each.fault}" for name, each in rows.items() if each.fault}
        result.worst = max([result.worst, *(each.worst for each in rows.values())])
    return result


def compare(model: GgufModel, context: ConversionContext, widened: F32Copy | None) -> Comparison:
    """On the way, `widened` gets the lossless values. It raises PortkitError if the source doesn't convert."""
    keeps_fp8 = any(tensor.type == "F8_E4M3" for _, tensor in model.tensors.values())  # as only `auto` does
    splitting = model.header.metadata.get("tokenizer.ggml.pre")  # the tokens check judges that
    first, *others = lossless.stream(
        context, "auto" if keeps_fp8 else "f32", splitting, partial(_compare, model, widened)
    )
    for other in others:
        first.compared |= other.compared
        first.faults |= other.faults
        first.unmatched += other.unmatched
        first.worst = max(first.worst, other.worst)
    return first


def check_tensors(model: GgufModel, found: Comparison) -> Check:
    apart = [name for name in model.tensors if name not in found.compared]
    figures = {"differ": found.faults, "not_compared": apart, "not_in_the_file": found.unmatched, "worst": found.worst}
    faults, notes = [f"{name} ({fault})" for name, fault in found.faults.items()], []
    if faults:
        notes.append(f"Further from the source than their type can make them: {list_some(faults, 6)}.")
    if len(faults) > len(model.tensors) / 2:
        notes.append("So many differ if the file is of another model, or was requantized from a coarser type.")
    if apart:
        notes.append(f"Laid out otherwise than this converter does it, and so not compared: {list_some(apart)}.")
    if found.unmatched:
        notes.append(f"Only the lossless conversion has {list_some(found.unmatched)}.")
    needed = [name for name in found.unmatched if not _is_optional(name, found.metadata)]
    if faults:
        status, figure = FAILED, f"{len(faults)} of {len(model.tensors)} differ"
    elif apart or needed:
        status, figure = NOT_RUN, f"{len(found.compared)} of {len(found.compared) + len(apart or needed)} compared"
    else:
        status, figure = PASSED, f"all {len(model.tensors)}, row by row"
    return Check("tensors", status, figure, "each type's error", " ".join(notes), figures)


def _is_optional(name: str, metadata: dict[str, Any]) -> bool:
    """A draft layer's tensor, or a scale for the activations."""
    blocks = _without_drafts(metadata).get(f"{metadata['general.architecture']}.block_count", math.inf)
    return name.endswith(".input_scale") or bool((layer := re.match(r"blk\.(\d+)\.", name)) and int(layer[1]) >= blocks)


def check_metadata(model: GgufModel, found: Comparison) -> Check:
    ours, theirs = (
        {key: value for key, value in side.items() if key == "general.architecture" or not key.startswith(UNHELD)}
        for side in map(_without_drafts, (model.header.metadata, found.metadata))
    )
    shared = [key for key in ours if key in theirs]
    differ = {key: contrast(ours[key], theirs[key]) for key in shared if not _equal(ours[key], theirs[key])}
    stops, kinds = (
        {found.metadata.get(slot) for slot in STOP_SLOTS},
        found.metadata.get("tokenizer.ggml.token_type", []),
    )
    for slot in STOP_SLOTS:  # they may come in any order, and the tokens check misses none; but no word may be one
        if (
            (stop := model.header.metadata.get(slot)) is not None
            and stop not in stops
            and kinds[stop : stop + 1] != [CONTROL]
        ):
            differ[slot] = contrast(stop, found.metadata.get(slot))
    notes = [f"{key} is {text} in the lossless conversion." for key, text in differ.items()]
    for side, keys in (("file", ours.keys() - theirs.keys()), ("lossless conversion", theirs.keys() - ours.keys())):
        notes += [f"Only the {side} has {list_some(sorted(keys), 6)}."] * bool(keys)
    figure = f"{len(differ)} of {len(shared)} keys differ" if differ else f"{len(shared)} keys equal"
    return Check("metadata", FAILED if differ else PASSED, figure, "equal", " ".join(notes), {"differ": differ})


def _without_drafts(metadata: dict[str, Any]) -> dict[str, Any]:
    """Draft (MTP) layers count as blocks, and a right file may leave them out."""
    own = f"{metadata.get('general.architecture')}."
    blocks, drafts = metadata.get(f"{own}block_count"), metadata.get(f"{own}nextn_predict_layers")
    if not blocks or not drafts:
        return metadata
    lists = {key: value for key, value in metadata.items() if key.startswith(own) and isinstance(value, list)}
    cut = {key: value[:-drafts] for key, value in lists.items() if len(value) == blocks}
    return metadata | cut | {f"{own}block_count": blocks - drafts, f"{own}nextn_predict_layers": 0}


def _equal(first: Any, second: Any) -> bool:
    """A setting may be stored once, or for each layer."""
    if isinstance(first, list) != isinstance(second, list):
        each, once = (first, second) if isinstance(first, list) else (second, first)
        return all(value == once for value in each)
    return bool(first == second)
