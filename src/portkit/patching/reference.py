"""transformers' and peft's view of a checkpoint, for hooks. It loads torch, so import it inside the hook."""

from portkit.reference.adapter_fit import expert_parameter, pattern_keys
from portkit.reference.modeling import name_of, short, skeleton

__all__ = ["expert_parameter", "name_of", "pattern_keys", "short", "skeleton"]
