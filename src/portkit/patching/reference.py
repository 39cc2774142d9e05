"""Tells hooks how transformers and peft read a checkpoint. It loads torch, so import it inside the hook."""

from portkit.reference.adapter_fit import expert_parameter, pattern_keys
from portkit.reference.chat_rendering import pair_prompt
from portkit.reference.effective_config import implied, rope, router_source, setting, text_config, windowed_layers
from portkit.reference.modeling import attention_window, name_of, short, skeleton
from portkit.reference.sentences import dense_weights
from portkit.reference.shapes import purpose

__all__ = [
    "attention_window",
    "dense_weights",
    "expert_parameter",
    "implied",
    "name_of",
    "pair_prompt",
    "pattern_keys",
    "purpose",
    "rope",
    "router_source",
    "setting",
    "short",
    "skeleton",
    "text_config",
    "windowed_layers",
]
