"""What llama.cpp's runtime does for one family or backend and not for the others, read from its source at the pin."""

import re
from collections.abc import Mapping
from typing import Any

# These scale attention by the head size, but at exactly this depth by the width per head.
SCALE_BY_WIDTH = {"gemma2": 46, "gemma3": 62}
# The tensors that the runtime multiplies through its LoRA-aware path.
ADAPTED = re.compile(
    r"token_embd|output|attn_(q|k|v|qkv|gate|qkv_gate|output)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?"
    r"|ffn_gate_inp(_shexp)?|ssm_(in|out|x|dt|alpha|beta|ba|beta_alpha\w*)|shortconv\.(in|out)_proj"
)
# Architectures whose graphs multiply some of those directly.
DIRECT = re.compile(
    r"bailingmoe3|clef|deepseek[2-9].*|dots3note|glm-dsa|glm5.*|granite.?switch|hy.v4|kimi.*|metis.*"
    r"|mistral.?(large)?4|plm|xing.*"
)
DIRECT_STILL_ADAPTED = re.compile(r"ffn_(gate|up|down)_(exps|shexp)")


def attention_scalar(architecture: str, layers: int, width: int, heads: int, head_size: int) -> int | None:
    """The number by whose root the runtime divides attention scores, for the families whose configs state one."""
    if architecture not in SCALE_BY_WIDTH:
        return None
    return width // heads if layers == SCALE_BY_WIDTH[architecture] else head_size


def applies_adapter(architecture: str, tensor: str) -> bool:
    """`tensor` is a GGUF name without `.weight`."""
    adapted = DIRECT_STILL_ADAPTED if DIRECT.fullmatch(architecture) else ADAPTED
    return bool(adapted.fullmatch(re.sub(r"^((enc|dec)\.)?blk\.\d+\.", "", tensor)))


def harmless_name(model_type: str, strips_spaces: bool) -> str:
    """The runtime strips spaces after special tokens if the name has "phi3" in it, which doesn't suit Phi-4."""
    return model_type if strips_spaces else model_type.replace("phi3", "phi")


def untabled_gap(backend: str, operation: Mapping[str, object]) -> str | None:
    """What a backend's source refuses, though its table of operations has no trial of it."""
    if (backend, operation["op"], operation.get("v")) == ("ET", "ROPE", 2):
        return "ROPE (on a view at an offset, as K is in a joined QKV)"
    return None


def without_small_difference(config: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """The config as the runtime takes it, and the setting that this leaves out, if its effect is known to be slight.

    gpt-oss's YaRN ramp ends between two frequencies, and the runtime rounds it outwards. That is a mean KL of about
    1e-5, but it tips some choices of experts, which would count against a miniature with random routers.
    """
    key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    rope = config.get(key) or {}
    published = config.get("model_type") == "gpt_oss" and rope.get("original_max_position_embeddings") == 4096
    if published and rope.get("truncate") is False:
        return config | {key: rope | {"truncate": True}}, f"{key}.truncate = false"
    return config, None
