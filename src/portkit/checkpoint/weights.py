"""Chooses the files that hold the weights, in transformers' order of preference."""

import re
from collections import defaultdict

from portkit.checkpoint.source import Source
from portkit.errors import InputError, list_some
from portkit.system.text import MAX_TABLE_BYTES, parse_object, read_text

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".nemo", ".npz")
LEFTOVERS = re.compile(
    r"(.*/)?(optimizer|scheduler|scaler|rng_state|training_args|trainer_state|.*_results\.json|adapter_).*"
    r"|.*\.(gguf|(gguf|imatrix)\.manifest\.json|imatrix|onnx|onnx_data|h5|msgpack|ot|tflite|bak|orig|incomplete|part)"
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SHARD = re.compile(r"(model|model\.safetensors|pytorch_model)-(\d+)-of-(\d+)(\.safetensors|\.bin)")


class NoWeights(InputError):
    """No file in the folder has a name that transformers uses for weights."""


def is_adapter(source: Source) -> bool:
    """Return whether a source holds an adapter and no model. Some trainers save the base's config.json with it."""
    weights = (name for name in source.names if name.endswith(WEIGHT_SUFFIXES) and "/" not in name)
    has_model = any(not LEFTOVERS.fullmatch(name) and "adapters" not in name for name in weights)
    return "adapter_config.json" in source.names and not has_model


def choose_weights(source: Source, stated: object = None) -> tuple[list[str], dict[str, str]]:
    """Return the weight files, and the index's map from tensor to file if an index chose them."""
    singles = ("model.safetensors", "pytorch_model.bin")
    for single in [stated.removesuffix(".index.json")] if isinstance(stated, str) else singles:
        index = f"{single}.index.json"
        if single in source.names:
            return _with_companions(source, single, index)
        if index in source.names:
            weight_map = _read_index(source, index)
            return _require_files(source, sorted(set(weight_map.values())), f"{index} lists it"), weight_map
    if shards := _unindexed_shards(source):
        return shards, {}
    if adapter := next((name for name in (*ADAPTER_WEIGHTS, "adapters.safetensors") if name in source.names), None):
        cure = "Give the base model in its place" if is_adapter(source) else "Put its adapter_config.json beside it"
        raise InputError(f"{source.label} holds a LoRA adapter ({adapter}), not a model. {cure}.")
    others = [name for name in source.names if name.endswith(WEIGHT_SUFFIXES) and not LEFTOVERS.fullmatch(name)]
    missing = f"{source.label} has no model.safetensors, pytorch_model.bin or shards of them."
    if others:
        raise NoWeights(f"{missing} Candidates: {list_some(others, 8)}. Rename the right one, or give its folder.")
    raise InputError(f"{missing} Download the weights.")


def _read_index(source: Source, name: str) -> dict[str, str]:
    weight_map = parse_object(read_text(source.path(name), name, MAX_TABLE_BYTES), name).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise InputError(f"{name} has no usable weight_map. Download it again, or delete it.")
    return {tensor: file.removeprefix("./") for tensor, file in weight_map.items()}


def _with_companions(source: Source, single: str, index: str) -> tuple[list[str], dict[str, str]]:
    """Return the single weight file, unless an index lists it among several. Any other index is stale."""
    try:
        weight_map = _read_index(source, index) if index in source.names else {}
    except InputError:
        weight_map = {}
    files = sorted(set(weight_map.values()))
    if single in files and len(files) > 1:
        return _require_files(source, files, f"{index} lists it"), weight_map
    return [single], {}


def _require_files(source: Source, files: list[str], reason: str) -> list[str]:
    if missing := [name for name in files if name not in source.names]:
        raise InputError(f"Missing: {list_some(missing)}, though {reason}. Download what is missing.")
    return files


def _unindexed_shards(source: Source) -> list[str]:
    sets = defaultdict(list)
    for match in filter(None, map(SHARD.fullmatch, source.names)):
        sets[match[4], match[1], match[3]].append(match)
    sets = defaultdict(list, {key: matches for key, matches in sets.items() if key[0] == ".safetensors"} or sets)
    if len(sets) > 1:
        candidates = ", ".join(f"{stem}-*-of-{total}{suffix}" for suffix, stem, total in sets)
        raise InputError(
            f"There are several sets of shards and no index to choose: {candidates}. Remove the stale ones."
        )
    for (suffix, stem, total), matches in sets.items():
        first, width = min(1, *(int(match[2]) for match in matches)), len(matches[0][2])
        names = [f"{stem}-{i:0{width}}-of-{total}{suffix}" for i in range(first, first + min(int(total), 100_000))]
        return _require_files(
            source, sorted({*names, *(match[0] for match in matches)}), "the other shards' names call for it"
        )
    return []
