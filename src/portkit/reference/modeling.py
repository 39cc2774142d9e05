"""Builds a checkpoint's config, model class and weightless model in transformers. For workers only."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.model import text_level
from portkit.system.private_apis import model_from_config

VERSION = transformers.__version__
LOADING = {"use_kernels": False}
# Keys that only say how the model is stored or run. An attention implementation can name a kernel on the hub.
NOT_ARITHMETIC = ("quantization_config", "auto_map", "attn_implementation", "_attn_implementation")
WRAPPER_PARTS = ("base_model", "model", "language_model", "backbone", "transformer", "base_layer")
GENERIC_WRAPPER = re.compile(r"(Auto|Peft|Lora|FSDP|Policy)\w*Model")
FIELD_ERROR = re.compile(r"Validation error for field '(\w+)'")


def _spelled_in_transformers(architecture: str) -> str | None:
    """Return transformers' name for a class without importing it. Case may differ, as in PhiMoEForCausalLM."""
    alike = [name for name in transformers.__all__ if name.lower() == architecture.lower()]
    return architecture if architecture in alike else next(iter(alike), None)


def _config_class(config: dict[str, Any]) -> Any:
    """Return the class of the config's model_type. If transformers lacks that, the architecture decides."""
    if str(config.get("model_type")) in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[config["model_type"]]
    return getattr(transformers, str(_spelled_in_transformers(config["architectures"][0]))).config_class


def wrapped_class(name: str, model_type: Any) -> str | None:
    """Return the class of `model_type` that the wrapper `name` wraps, or None if `name` looks like an architecture."""
    from transformers.models.auto import modeling_auto as auto

    if name.lower() in map(str.lower, transformers.__all__) or not isinstance(model_type, str):
        return None
    tasks = (
        "FOR_IMAGE_TEXT_TO_TEXT_",
        "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
        "FOR_CAUSAL_LM_",
        "FOR_SEQUENCE_CLASSIFICATION_",
        "",
    )
    tables = [getattr(auto, f"MODEL_{task}MAPPING_NAMES") for task in tasks]
    classes: list[str | None] = [
        table[model_type] if isinstance(table.get(model_type), str) else None for table in tables
    ]
    if inside := [each for each in classes if each and each in name]:
        return max(inside, key=len)
    if name.endswith("ForSequenceClassification") and GENERIC_WRAPPER.match(name):
        return classes[3]
    anonymous = not re.search(r"For[A-Z]|Reward|Model$", name) or GENERIC_WRAPPER.match(name)
    return next(filter(None, classes[:3]), None) if anonymous else None


def class_of_type(model_type: str) -> str | None:
    """Return the class that AutoModelForCausalLM loads for this model_type, if any."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return name if isinstance(name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type), str) else None


def is_known(checkpoint: Checkpoint) -> bool:
    """Return whether the installed transformers has the architecture."""
    return _spelled_in_transformers(checkpoint.architecture) is not None


def unknown_architecture_message(checkpoint: Checkpoint) -> str:
    return f"transformers {transformers.__version__} doesn't know {checkpoint.architecture or 'this architecture'}."


def model_class(checkpoint: Checkpoint) -> Any:
    cls = getattr(transformers, name, None) if (name := _spelled_in_transformers(checkpoint.architecture)) else None
    return cls if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel) else None


def raw_config(checkpoint: Checkpoint) -> dict[str, Any]:
    raw = copy.deepcopy(checkpoint.config)
    if "attention_head_dim" in checkpoint.settings:  # the older key, which transformers 5 ignores for its default
        text_level(raw)["head_dim"] = checkpoint.head_size
    return raw


def load_config(raw: dict[str, Any], warn: Callable[[str], None] = lambda _: None) -> Any:
    """Return the unquantized model's config. A field that transformers rejects is cast to float or else dropped."""
    raw = copy.deepcopy(raw)
    levels = [raw, *(value for value in raw.values() if isinstance(value, dict))]
    for level in levels:
        for name in NOT_ARITHMETIC:
            level.pop(name, None)
        if type(pad := level.get("pad_token_id")) is int and pad >= level.get("vocab_size", pad + 1):
            level["pad_token_id"] = None
    while True:
        try:
            cls = _config_class(raw)
            return cls.from_dict(copy.deepcopy(raw) | {"model_type": cls.model_type})
        except Exception as error:
            key = match[1] if (match := FIELD_ERROR.search(str(error))) else None
            if not key or not (holders := [level for level in levels if key in level]):
                raise
            for level in holders:
                if type(level[key]) is int:
                    level[key] = float(level[key])
                else:
                    warn(f"config.json: transformers rejects the value {level.pop(key)!r} of {key}.")


def weightless(cls: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_from_config(cls, copy.deepcopy(config))


def skeleton(checkpoint: Checkpoint) -> Any:
    """Return `checkpoint`'s model on the meta device, or None if transformers can't build it."""
    try:
        return weightless(cls, load_config(raw_config(checkpoint))) if (cls := model_class(checkpoint)) else None
    except Exception:
        return None


def load_weightless(cls: Any, config: Any, shapes: Mapping[str, tuple[int, ...] | None]) -> tuple[Any, dict[str, Any]]:
    """Load meta tensors of these names and shapes, and return the model with transformers' loading report."""
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items() if shape is not None}
    options = {"device_map": "meta", "ignore_mismatched_sizes": True, "output_loading_info": True, **LOADING}
    model, report = cls.from_pretrained(None, config=copy.deepcopy(config), state_dict=tensors, **options)
    return model, report


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside a peft model, with the adapter's layers still in it."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def states(model: Any, **inputs: Any) -> Any:
    """Return each token's last hidden state."""
    return unwrapped(model).base_model(**inputs).last_hidden_state


def outputs(model: Any, **inputs: Any) -> Any:
    """Return each token's logits, or its last hidden state if the model can't generate.

    In an encoder-decoder model, the encoder gets the same tokens as the decoder, except for the first.
    """
    if not (body := unwrapped(model)).can_generate():
        return states(model, **inputs)
    if body.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": inputs["input_ids"], "input_ids": inputs["input_ids"][:, 1:]}
    return model(**inputs, use_cache=False).logits


def short(name: str) -> str:
    """Return a tensor's or module's `name` without the wrapper parts that differ between libraries and versions."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_PARTS)


def align_prefixes(checkpoint: Checkpoint) -> Checkpoint:
    """Rename tensors under any `language_model.` prefix, which upstream accepts, to where transformers expects them."""
    stored, cls = checkpoint.embeddings, model_class(checkpoint)
    if not stored or "language_model." not in stored or not cls:
        return checkpoint
    model, report = load_weightless(
        cls, load_config(raw_config(checkpoint)), {stored: checkpoint.tensors[stored].shape}
    )
    expected = name_of(model, model.get_input_embeddings()) or stored
    if not report["unexpected_keys"] or short(expected) != short(stored):
        return checkpoint
    moves = {stored.removesuffix(short(stored)): expected.removesuffix(short(expected))}
    if checkpoint.head and (head := name_of(model, model.get_output_embeddings())):
        moves = {checkpoint.head.removesuffix("weight"): head.removesuffix("weight"), **moves}

    def rename(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in moves.items() if name.startswith(old)), name)

    return replace(checkpoint, tensors={rename(name): info for name, info in checkpoint.tensors.items()})


def name_of(model: Any, module: Any) -> str | None:
    """Return the name of `module`'s weight in `model`, or None if the model has no such module."""
    return next((f"{name}.weight" for name, other in model.named_modules() if other is module), None)


def attention_window(checkpoint: Checkpoint) -> int | None:
    """Return `checkpoint`'s sliding window or attention chunk size in transformers: 0 if none, None if unknown."""
    try:
        config = load_config(raw_config(checkpoint)).get_text_config()
    except Exception:
        return None
    if getattr(config, "use_bidirectional_attention", None) is True:  # transformers stores the one-sided width
        return checkpoint.settings.get("sliding_window")
    kinds, known = getattr(config, "layer_types", None), default_settings(checkpoint)
    for key, kind in (("sliding_window", "sliding"), ("attention_chunk_size", "chunked")):
        size = getattr(config, key, None) if key in known else None
        if type(size) is int and (not kinds or any(kind in each for each in kinds)):
            return size
    return 0


def default_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return transformers' default config for the language model, which applies where config.json has no value."""
    try:
        return dict(_config_class(checkpoint.settings)().to_dict())
    except Exception:
        return {}
