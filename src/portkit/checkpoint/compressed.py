"""Reads a compressed-tensors config, which may describe integer, FP8 or NVFP4 weights."""

from collections.abc import Iterator
from typing import Any

DEFAULTS = {"num_bits": 8, "type": "int", "symmetric": True}
OPTIONS = {
    *DEFAULTS, "group_size", "strategy", "block_structure", "dynamic", "actorder", "scale_dtype", "zp_dtype",
    "observer", "observer_kwargs", "targets",
}  # fmt: skip
FOLDED = ("weight_input", "weight_output")  # a transform in these places is already in the weights


def _entries(table: Any) -> list[dict[str, Any]]:
    values = table.values() if isinstance(table, dict) else table if isinstance(table, list) else ()
    return [each for each in values if isinstance(each, dict)]


def weight_groups(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each config group's weight settings, with defaults filled in and its targets added."""
    return [
        DEFAULTS | group["weights"] | {"targets": group["targets"] if isinstance(group.get("targets"), list) else []}
        for group in _entries(config.get("config_groups"))
        if isinstance(group.get("weights"), dict)
    ]


def only_group(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the weight settings if there is exactly one config group, since upstream supports no more."""
    groups = weight_groups(config)
    return groups[0] if groups and len(config["config_groups"]) == 1 else None


def unsupported_features(config: dict[str, Any]) -> Iterator[str]:
    """Yield the unsupported options that change what the stored values mean."""
    for group in weight_groups(config):
        yield from (f"{key} = {value}" for key, value in group.items() if key not in OPTIONS and value)
        if group["type"] not in ("int", "float"):
            yield f"type = {group['type']}"
    for sparsity in _entries([config.get("sparsity_config")]):
        if sparsity.get("format", "dense") != "dense":
            yield f"sparsity_config.format = {sparsity['format']}"
    for transforms in _entries([config.get("transform_config")]):
        uses = (use for group in _entries(transforms.get("config_groups")) for use in _entries(group.get("apply")))
        places = (use.get("location") for use in uses)
        yield from (f"transform_config, at the location {place}" for place in places if place not in FOLDED)
