"""The tensors and metadata checks: compare a GGUF with a lossless conversion of its source."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.checks import FAILED, NOT_RUN, PASSED, Check
from portkit.errors import list_some
from portkit.gguf_file.diff import describe_difference
from portkit.gguf_file.header import GgufTensor, Header
from portkit.gguf_file.model import GgufModel
from portkit.verification.tokens import STOP_SLOTS

DESCRIPTIVE = ("general.", "quantize.", "split.")
# Descriptive keys, and keys with several valid values, whose effect the tokens and chat checks test instead.
IGNORED_KEYS = (
    *DESCRIPTIVE,
    "tokenizer.ggml.pre",
    "tokenizer.chat_template",
    "tokenizer.ggml.padding_token_id",
    *STOP_SLOTS,
)
HEAD = "output.weight"
ROPE_TENSORS = {"llama3": ["rope_freqs.weight"], "longrope": ["rope_factors_long.weight", "rope_factors_short.weight"]}
CONTROL = 3  # the type of a special token


@dataclass
class Comparison:
    metadata: dict[str, Any] = field(default_factory=dict)
    compared: dict[str, GgufTensor] = field(default_factory=dict)  # the lossless tensor for each of the file's
    faults: dict[str, str] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)  # lossless tensors with no counterpart in the file
    worst: float = 0


def check_tensors(model: GgufModel, result: Comparison) -> Check:
    skipped = [name for name in model.tensors if name not in result.compared]
    figures = {
        "differ": result.faults,
        "not_compared": skipped,
        "not_in_the_file": result.unmatched,
        "worst": result.worst,
    }
    faults, notes = [f"{name} ({fault})" for name, fault in result.faults.items()], []
    if faults:
        notes.append(f"Further from the source than their type's rounding explains: {list_some(faults, 6)}.")
    if len(faults) > len(model.tensors) / 2:
        notes.append("When so many differ, the file may be of another model, or requantized from a coarser type.")
    if skipped:
        notes.append(f"Laid out differently than by this converter, and so not compared: {list_some(skipped)}.")
    if result.unmatched:
        notes.append(f"Only the lossless conversion has {list_some(result.unmatched)}.")
    needed = [name for name in result.unmatched if not _is_optional(name, result.metadata)]
    if faults:
        status, figure = FAILED, f"{len(faults)} of {len(model.tensors)} differ"
    elif skipped or needed:
        status, figure = (
            NOT_RUN,
            f"{len(result.compared)} of {len(result.compared) + len(skipped or needed)} compared",
        )
    else:
        status, figure = PASSED, f"all {len(model.tensors)}, row by row"
    return Check("tensors", status, figure, "each type's error", " ".join(notes), figures)


def check_presence(model: GgufModel, expected: Header, source: Checkpoint) -> Check | None:
    """Return a failure if the file lacks a tensor that llama.cpp does without, such as the scaling of its RoPE.

    `expected` has no tensors if the source has no weights. Another converter may lay the weights out differently.
    """
    names, own = [tensor.name for tensor in expected.tensors], model.tensors.keys()
    has_same_layout = own - {HEAD} <= set(names)
    missing = [name for name in names if name not in own and (has_same_layout or name.startswith("rope_"))]
    if not names and not any(name.startswith("rope_") for name in own):
        missing += ROPE_TENSORS.get(source.rope["rope_type"], [])
    is_tied = source.settings.get("tie_word_embeddings", True)
    missing = [name for name in missing if not (_is_optional(name, expected.metadata) or (name == HEAD and is_tied))]
    detail, figures = f"The file lacks {list_some(missing)}.", {"differ": dict.fromkeys(missing, "missing")}
    return Check("tensors", FAILED, f"{len(missing)} missing", "all present", detail, figures) if missing else None


def _is_optional(name: str, metadata: dict[str, Any]) -> bool:
    """Return whether a file may omit this tensor, as it may a draft (MTP) layer's or an activation scale."""
    blocks = without_drafts(metadata).get(f"{metadata['general.architecture']}.block_count", math.inf)
    return name.endswith(".input_scale") or bool((layer := re.match(r"blk\.(\d+)\.", name)) and int(layer[1]) >= blocks)


def check_metadata(model: GgufModel, comparison: Comparison) -> Check:
    actual, expected = (
        {key: value for key, value in side.items() if key == "general.architecture" or not key.startswith(IGNORED_KEYS)}
        for side in map(without_drafts, (model.header.metadata, comparison.metadata))
    )
    shared = [key for key in actual if key in expected]
    differ = {
        key: describe_difference(actual[key], expected[key])
        for key in shared
        if not are_equal(actual[key], expected[key])
    }
    stops, token_types = (
        {comparison.metadata.get(slot) for slot in STOP_SLOTS},
        comparison.metadata.get("tokenizer.ggml.token_type", []),
    )
    for slot in STOP_SLOTS:  # only reject ordinary tokens: order is free, and the tokens check finds missing stops
        if (stop := model.header.metadata.get(slot)) is None:
            continue
        if type(stop) is not int or (stop not in stops and token_types[stop : stop + 1] != [CONTROL]):
            differ[slot] = describe_difference(stop, comparison.metadata.get(slot))
    notes = [f"{key} is {text} in the lossless conversion." for key, text in differ.items()]
    for side, keys in (
        ("file", actual.keys() - expected.keys()),
        ("lossless conversion", expected.keys() - actual.keys()),
    ):
        notes += [f"Only the {side} has {list_some(sorted(keys), 6)}."] * bool(keys)
    figure = f"{len(differ)} of {len(shared)} keys differ" if differ else f"{len(shared)} keys equal"
    return Check("metadata", FAILED if differ else PASSED, figure, "equal", " ".join(notes), {"differ": differ})


def without_drafts(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata without draft (MTP) layers, which count as blocks but which a correct file may omit."""
    prefix = f"{metadata.get('general.architecture')}."
    blocks, drafts = metadata.get(f"{prefix}block_count"), metadata.get(f"{prefix}nextn_predict_layers")
    if type(blocks) is not int or type(drafts) is not int or not drafts:
        return metadata
    lists = {key: value for key, value in metadata.items() if key.startswith(prefix) and isinstance(value, list)}
    cut = {key: value[:-drafts] for key, value in lists.items() if len(value) == blocks}
    return metadata | cut | {f"{prefix}block_count": blocks - drafts, f"{prefix}nextn_predict_layers": 0}


def are_equal(first: Any, second: Any) -> bool:
    """Return whether two settings are equal, where either may be stored once or per layer."""
    if isinstance(first, list) != isinstance(second, list):
        each, once = (first, second) if isinstance(first, list) else (second, first)
        return all(value == once for value in each)
    return bool(first == second)
