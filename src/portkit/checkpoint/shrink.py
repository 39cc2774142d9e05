"""Shrinks a config to a miniature: the same architecture and settings, with narrow layers.

The depth and the vocabulary size are kept because llama.cpp infers settings from them. The head size is kept because
many settings depend on it.
"""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

from portkit.checkpoint.model import Checkpoint, text_level
from portkit.checkpoint.validation.structure import EXPERT_COUNTS

WIDTHS = ("hidden_size", "n_embd", "d_model", "n_embed")
HEADS = ("num_attention_heads", "n_head", "n_heads")
SHARED_HEADS = re.compile(r"num_(global_)?(key_value|kv)_heads|n_head_kv|multi_query_group_num|num_query_groups")
OTHER_HEADS = re.compile(r"(mamba|linear)_n\w*_heads|num_heads")
INNER = re.compile(r"intermediate_size|ffn_\w*(size|dim)|n_inner|ff_dim")
DEPTHS = ("num_hidden_layers", "depth", "num_layers", "encoder_layers")
WINDOWS = ("sliding_window", "attention_chunk_size")
WIDTH, EXPERTS, WINDOW = 128, 8, 16
SMALL = 2 * 10**7  # a model with at most this many parameters is not shrunk


def _change(settings: dict[str, Any], is_chosen: Callable[[str], object], change: Callable[[int], int]) -> None:
    """Apply `change` to the positive integers under the chosen keys, including those in per-layer lists."""

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(apply, value))
        return change(value) if type(value) is int and value > 0 else value

    settings.update({key: apply(value) for key, value in settings.items() if is_chosen(key)})


def miniatures(config: dict[str, Any], checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the miniature config with few experts, and with all of them. A small checkpoint is not shrunk."""
    if 0 < sum(tensor.count for tensor in checkpoint.tensors.values()) <= SMALL:
        return config, config
    return with_few_experts(all_experts := narrow_config(config)), all_experts


def narrow_config(config: dict[str, Any]) -> dict[str, Any]:
    text = text_level(config := copy.deepcopy(config))
    for tower in (value for value in config.values() if isinstance(value, dict) and value is not text):
        _change(tower, DEPTHS.__contains__, lambda _: 1)  # a tower is built, but never run
    width, heads = (next((text[key] for key in keys if type(text.get(key)) is int), 0) for keys in (WIDTHS, HEADS))
    if width <= WIDTH:
        return config
    few = min(heads, 4 if heads and width // heads <= 32 else 2)
    own_size = text.get("kv_lora_rank") or (text.get("head_dim") or 0) * heads not in (0, width)
    others = [value for key, value in text.items() if OTHER_HEADS.fullmatch(key) and type(value) is int]
    tied = any("mamba" in key for key in text) or not heads
    if heads and not own_size:
        narrow = width // heads * few
    else:
        narrow = width if tied else WIDTH
        while narrow // 2 >= WIDTH and narrow % 32 == 0:  # a Mamba layer's heads have to shrink with it
            narrow //= 2
        narrow *= 2 if narrow == (text.get("head_dim") or 0) * few else 1  # keep width != head_dim * heads
    divisor = math.gcd(width // narrow if tied else 0, *others) or 1
    _change(text, WIDTHS.__contains__, lambda _: narrow)
    _change(text, HEADS.__contains__, lambda _: few)
    _change(text, SHARED_HEADS.fullmatch, lambda count: few if count == heads else min(count, max(1, few // 2)))
    _change(text, OTHER_HEADS.fullmatch, lambda count: count // divisor)
    _change(text, ("n_groups", "mamba_n_groups").__contains__, lambda n: math.gcd(n, *(m // divisor for m in others)))
    _change(text, INNER.search, lambda size: max(32, size * narrow // width // (8 if heads else 1) // 16 * 16))
    _change(text, ("mamba_d_ssm", "d_inner").__contains__, lambda size: size // divisor)
    _change(text, "hidden_size_per_layer_input".__eq__, lambda _: 8)
    return config


def with_few_experts(config: dict[str, Any]) -> dict[str, Any]:
    text = text_level(config := copy.deepcopy(config))
    if any(type(text.get(key)) is int and text[key] > EXPERTS for key in EXPERT_COUNTS):
        groups = text.get("n_group")
        _change(text, EXPERT_COUNTS.__contains__, lambda _: EXPERTS)
        _change(text, "n_group".__eq__, lambda count: min(count, 2))
        _change(text, "topk_group".__eq__, lambda count: text.get("n_group", 1) if count == groups else 1)
        _change(
            text,
            re.compile(r"(num_)?experts_(per_tok\w*|top_k)|top_k_experts|moe_topk|moe_k").fullmatch,
            lambda k: min(k, 3),
        )
    return config


def with_short_window(config: dict[str, Any], window: int) -> dict[str, Any]:
    """Return the config with its attention window shortened, so that a short text exceeds it."""
    text = text_level(config := copy.deepcopy(config))
    _change(text, lambda key: key in WINDOWS and text[key] == window, lambda _: WINDOW)
    return config


def with_settings(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the config with these settings applied. Nested names use dots, and the value `...` removes one."""
    text = text_level(config := copy.deepcopy(config))
    for name, value in settings.items():
        *path, key = name.split(".")
        if path[:1] == ["rope_parameters"] and path[0] not in text:  # the older config format
            path = ["rope_scaling"] if key in (text.get("rope_scaling") or ()) else []
        for level in (text, config) if key == "tie_word_embeddings" else (text,):
            for step in path:
                level = level.setdefault(step, {})
            level.pop(key, None)
            level.update({} if value is ... else {key: copy.deepcopy(value)})
    return config
