"""The settings that transformers runs a checkpoint with, whether or not config.json states them. For workers only."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import transformers

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.reference import modeling
from portkit.upstream.atlas import DEPTH, HEAD_SIZE, Flat

BESIDE_ROPE = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
ENDLESS = 3e38  # JSON has no infinity
# Keys that say how a model is saved, trained or sampled.
BOOKKEEPING = re.compile(
    r"^(_|output_(att|hid|rou)|return_|init|id2label|label2id|problem_type|chunk_size_feed|is_encoder_decoder)"
    r"|^(architectures|model_type|transformers_version|(torch_)?dtype|use_cache|auto_map|name_or_path)$"
    r"|_ids?$|_token_index$|drop|initializer|loss|jitter|noise|^summary_|kernels$|logits_to_keep|pretraining_tp"
)


def text_config(checkpoint: Checkpoint) -> Any:
    """Return transformers' config of `checkpoint`'s language model, or None if it lacks or rejects it."""
    try:
        return modeling.load_config(modeling.raw_config(checkpoint)).get_text_config()
    except Exception:
        return None


def setting(checkpoint: Checkpoint, key: str) -> Any:
    """Return `key` from `checkpoint`'s language model config, or None if transformers lacks the config or key."""
    try:
        return getattr(text_config(checkpoint), key)
    except Exception:
        return None


def implied(checkpoint: Checkpoint, key: str) -> Any:
    """Return `checkpoint`'s setting `key`, or else a numeric attribute of that name that its text modules agree on."""
    if (value := setting(checkpoint, key)) is None:
        model = modeling.skeleton(checkpoint)
        modules = [each for name, each in (model.named_modules() if model else ()) if not OTHER_TOWERS.search(name)]
        numbers = {vars(each)[key] for each in modules if type(vars(each).get(key)) in (int, float)}
        return numbers.pop() if len(numbers) == 1 else None
    return value


def windowed_layers(checkpoint: Checkpoint) -> list[bool] | None:
    """Return whether each of `checkpoint`'s layers uses sliding or chunked attention, or None without layer_types."""
    kinds = setting(checkpoint, "layer_types")
    return ["sliding" in kind or "chunked" in kind for kind in kinds] if kinds else None


def rope(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return `checkpoint`'s RoPE settings, or {} if they differ by layer or transformers doesn't know the config."""
    parameters = setting(checkpoint, "rope_parameters") or setting(checkpoint, "rope_scaling") or {}
    kind = parameters.get("rope_type", parameters.get("type"))
    # transformers 4 keeps these beside the others.
    beside = {key: value for key in BESIDE_ROPE if (value := setting(checkpoint, key)) is not None}
    return beside | parameters | {"rope_type": kind} if kind else {}


def router_source(checkpoint: Checkpoint) -> str:
    """Return the source code of `checkpoint`'s MoE block and router in transformers, or "" if it has none."""
    model = modeling.skeleton(checkpoint)
    for block in model.modules() if model else ():
        parts = dict(block.named_children())
        if "experts" in parts and (router := parts.get("gate", parts.get("router"))) is not None:
            return inspect.getsource(type(block)) + inspect.getsource(type(router))
    return ""


def is_backbone(checkpoint: Checkpoint) -> bool:
    """Return whether the architecture is a causal language model's class without its head. This imports no model."""
    if not checkpoint.architecture.endswith("Model"):
        return False
    return f"{checkpoint.architecture.removesuffix('Model')}ForCausalLM" in transformers.__all__


def flat(checkpoint: Checkpoint) -> tuple[str, Flat]:
    """Return the language model's model_type and flattened settings, with transformers 5's keys. Empty if unknown."""
    try:
        whole = modeling.load_config(modeling.raw_config(checkpoint))
        config = whole.get_text_config()
        settings = config.to_dict()
    except Exception:
        return "", {}
    if (tied := getattr(whole, "tie_word_embeddings", None)) is not None:
        settings["tie_word_embeddings"] = tied
    if "rope_theta" in settings and "rope_parameters" not in settings:  # transformers 4
        settings["rope_parameters"] = settings.pop("rope_scaling", None) or {"rope_type": "default"}
        settings["rope_parameters"] |= {key: settings.pop(key) for key in BESIDE_ROPE if key in settings}
    flattened = dict(_leaves(settings, "")) | {DEPTH: getattr(config, DEPTH, 0)}
    with suppress(Exception):  # it may have no attention heads, or a different number in each layer
        flattened[HEAD_SIZE] = config.hidden_size // config.num_attention_heads
        flattened["head_dim"] = flattened.get("head_dim") or flattened[HEAD_SIZE]
    return config.model_type, flattened


def _leaves(level: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    if kind := level.get("rope_type", level.get("type") if prefix.startswith("rope") else None):
        stated = {key: value for key, value in level.items() if key != "type" and value is not None}
        level = {"partial_rotary_factor": 1.0} | (YARN if kind == "yarn" else {}) | stated | {"rope_type": kind}
    for key, value in level.items():
        if isinstance(value, dict) and not BOOKKEEPING.search(str(key)):
            yield from _leaves(value, f"{prefix}{key}.")
        elif not BOOKKEEPING.search(str(key)):
            yield prefix + str(key), _finite(value)


def _finite(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_finite, value))
    return min(value, ENDLESS) if isinstance(value, float) else value
