"""What llama.cpp's runtime, or MLX, does for one family or backend and not for the others, read from its source."""

import re
from collections.abc import Mapping
from typing import Any

# These scale attention by the head size, but at exactly this depth by the width per head.
SCALE_BY_WIDTH = {"gemma2": 46, "gemma3": 62}
# The matrices that graphs multiply through the LoRA-aware path. `make sweep` holds these two against the runtime.
ADAPTED = re.compile(
    r"token_embd|output|attn_(q|k|v|qkv|gate|qkv_gate|output)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?"
    r"|ffn_gate_inp(_shexp)?|ssm_(in|out|x|dt|alpha|beta|ba|beta_alpha\w*)|shortconv\.(in|out)_proj"
    r"|inp_gate|proj|laurel_[lr]|altup_(predict|correct)_coef|attn_([kv]_conv_proj|rel|sink_proj)"
    r"|time_mix_(key|value|receptance|gate|output)|channel_mix_(key|value|receptance)"
    r"|(hc_attn|hc_ffn|output_hc)_(up|down(_inject)?)|ffn_router_(fc[12]|out)"
)
# The graphs that multiply some of those directly.
DIRECT = {
    r"bailingmoe3|deepseek[2-9].*|dots3note|glm-dsa|glm5.*|hy.v4|kimi.*|mistral.?(large)?4|plm|xing.*": (
        r"output|attn_(q|k|v|qkv|gate)|ssm_.*"
    ),
    r"bailingmoe3|deepseek4.*|glm5.*|kimi.*": r"attn_output",
    r"kimi-k31?": r"ffn_(gate|up|down)(_shexp)?|ffn_gate_inp",
    r"clef|granite.?switch|metis.*": r"(?!ffn_(gate|up|down)_(exps|shexp)$).*",
}
# Upstream's converter can write a window for these, and their graphs have none.
DROPS_WINDOW = ("phi3", "phimoe", "deepseek2", "deepseek2-ocr", "deepseek32", "glm-dsa", "hy_v4", "xing4_0")
FIXED_WINDOW = {"llama4": 8192, "smallthinker": 4096}
# These have a window at exactly this depth. With one, their other layers don't rotate.
WINDOW_AT_DEPTH = {"exaone4": 64}
# Where the file has no list of sliding layers, the last of every so many is full; in FULL_FIRST, the first.
WINDOW_PERIOD = {
    **dict.fromkeys(("gemma2", "gpt-oss"), 2),
    "modern-bert": 3,
    **dict.fromkeys(("afmoe", "cohere2", "cohere2moe", "exaone-moe", "exaone4", "laguna", "limite", "llama4"), 4),
    **dict.fromkeys(("mellum", "muse-glimmer", "olmo2", "smallthinker"), 4),
    **dict.fromkeys(("gemma3n", "ricursive"), 5),
    **dict.fromkeys(("gemma-embedding", "gemma-embedding2", "gemma3"), 6),
    "plamo3": 8,
}
FULL_FIRST = ("cohere2moe", "laguna", "modern-bert", "smallthinker")
OPTIONAL_WINDOW = ("afmoe", "gemma3", "laguna", "mellum", "modern-bert", "olmo2", "plamo3")  # 0 switches it off
SLIDES_ONLY_BY_MASK = ("gemma2", "gpt-oss", "llama4")  # in the others, a layer's kind also decides its rope
# These don't fall back to the embeddings when the file has no output head.
NEEDS_HEAD = re.compile(
    r"apertus|arwkv7|baichuan|bailingmoe2?|dbrx|deepseek41?|dots1|exaone-moe|flint|glm5-next|gpt-oss|gptneox"
    r"|hy_v4|inkling2"
    r"|internlm2|jais|kimi-(k31?|linear)|kolibri1|llada-moe|maion-coder|maple|mellum|mimo2|minimax-m[23]|mistral-large4"
    r"|muse-(glimmer|spark)|nemotron|olmo[2e]|orion|phi2|phimoe|plamo|qwen|qwen2moe|rwkv(6|6qwen2|7)|stablelm|xverse"
)
# The tensors of each layer whose bias these insist on.
NEEDS_BIASES = {
    **dict.fromkeys(("jais2", "starcoder2"), ("attn_output", "ffn_up", "ffn_down")),
    **dict.fromkeys(("falcon-h1", "granitehybrid", "jamba", "mamba", "mamba2"), ("ssm_conv1d",)),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), ("ssm_conv1d",)),
    "gptneox": ("attn_qkv", "attn_output"),
    "gpt-oss": ("attn_output",),
}
# From this layer on, these use an earlier layer's keys and values, and still insist on the layer's own tensors.
SHARES_CACHE_FROM = {"gemma3n": 20}
# Its sparse layers divide a variance by n - 1, where transformers has n. That shows in an MLP narrower than this.
LEAST_SPARSE_WIDTH = {"gemma3n": 1024}
# These multiply each rope frequency's period by rope_freqs, or under longrope by rope_factors_long or _short.
READS_ROPE_FREQS = re.compile(
    r"apertus|arcee|cogvlm|deci|exaone(4|-moe)?|falcon-h1|granite(moe|hybrid|_swa)?|llada|llama4?|minicpm|mistral3"
    r"|nanbeige|pangu-embedded|refact"
)
READS_LONGROPE = re.compile(r"apertus|deci|granite(moe|_swa)?|llama|minicpm3?|mistral3|pangu-embedded|phi3|refact")
READS_YARN_BETAS = ("grok", "k2-horizon", "laguna", "mistral3")
YARN_BETAS = (32.0, 1.0)  # what the others use. All of them round the ends of the ramp.
# Without expert_gating_func, these take softmax or abort.
NEEDS_GATING = (
    "deepseek2",
    "deepseek2-ocr",
    "deepseek32",
    "dots1",
    "exaone-moe",
    "kimi-linear",
    "minimax-m2",
    "mistral4",
    "xing4_0",
)
# Whether these normalise the weights of the chosen experts, whatever the file says.
NORMALISES_EXPERTS = {"qwen2moe": False, "olmoe": False, "qwen3moe": True, "lfm2moe": True}
# The sizes, least and most, by which the runtime takes a file for a certain model, and what else it then assumes.
RECOGNISED_BY = {
    "command-r": [{"num_hidden_layers": [64, 10_000]}],
    "deepseek2": [
        {"num_hidden_layers": [26, 27]},
        {"num_hidden_layers": [48, 48], "vocab_size": [128256, 128256]},
    ],
    "exaone4": [{"num_hidden_layers": [64, 64]}],
    "llama4": [{"num_local_experts": [128, 128]}],
}
GUESSED = {"q_lora_rank", "sliding_window", "layer_types", "use_qk_norm"}

# The families whose tensors mlx-lm rearranges, and that were held against it: with what it calls the experts' parts.
MLX_LAYOUTS: dict[str, dict[str, str]] = {
    **{family: {} for family in ("glm4_moe", "lfm2", "mamba2", "olmoe", "qwen2_moe", "qwen3_moe")},
    **{family: {} for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next")},
    "mixtral": {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "nemotron_h": {"fc1": "up_proj", "fc2": "down_proj"},
}
# It stores these families' norms with the 1 that transformers adds to them as it runs.
MLX_ADDS_ONE = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
MLX_NORMS = re.compile(r"(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight$")


def needs_gating(architecture: str, layers: int, tokens: int) -> bool:
    """Whether the runtime must be told that a router is a sigmoid. It knows GLM 4.7 Flash by its sizes."""
    return architecture in NEEDS_GATING and not (
        architecture == "deepseek2" and layers in (47, 48) and tokens == 154880
    )


def needs_query_rank(architecture: str, layers: int, tokens: int) -> bool:
    """Whether the runtime insists on q_lora_rank. It knows the models that have none by their sizes."""
    return architecture in ("deepseek2", "mistral4") and layers not in (26, 27) and (layers, tokens) != (48, 128256)


def runtime_window(architecture: str, layers: int, stated: int | None) -> int:
    """The window or chunk that the runtime gives some layers, or 0. `stated` is the file's."""
    if architecture in DROPS_WINDOW or layers != WINDOW_AT_DEPTH.get(architecture, layers):
        return 0
    if stated is None:
        return FIXED_WINDOW["llama4"] if architecture == "llama4" else 0
    return stated and FIXED_WINDOW.get(architecture, stated)


def safe_context(wanted: int, used: int) -> int | None:
    """Up to this length, two different windows give the same results. 0 is no window."""
    return None if wanted == used else min(size for size in (wanted, used) if size)


def sliding_layers(architecture: str, layers: int, stated: int | list[bool] | None) -> list[bool] | None:
    """Which layers the runtime gives its window, given the file's pattern. None if it takes no such pattern."""
    if architecture not in WINDOW_PERIOD:
        return None
    if isinstance(stated, list):
        return stated
    period = WINDOW_PERIOD[architecture] if stated is None else stated
    return [not period or (layer + (architecture not in FULL_FIRST)) % period != 0 for layer in range(layers)]


def attention_scalar(architecture: str, layers: int, width: int, heads: int, head_size: int) -> int | None:
    """The number by whose root the runtime divides attention scores, for the families whose configs state one."""
    if architecture not in SCALE_BY_WIDTH:
        return None
    return width // heads if layers == SCALE_BY_WIDTH[architecture] else head_size


def fixed_temperature(architecture: str, settings: Mapping[str, Any], context: int) -> list[tuple[str, Any, Any]]:
    """Each setting of Llama 4's attention temperature that differs from the runtime's, if a text can reach it."""
    used = {"attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1}
    stated = {key: settings.get(key, value) for key, value in used.items()}
    stated["attn_temperature_tuning"] = tuned = bool(stated["attn_temperature_tuning"])
    if architecture != "llama4" or context < min(stated["floor_scale"] if tuned else 8192, 8192):
        return []
    return [(key, stated[key], value) for key, value in used.items() if stated[key] != value]


def runs_dense(architecture: str, layers: list[tuple[int, int, bool]]) -> bool:
    """Whether the graph has a place for these linear layers after the pooling, each as (outputs, inputs, biased)."""
    if architecture == "gemma-embedding":
        return len(layers) <= 2 and layers[-1][0] == layers[0][1] and not any(biased for *_, biased in layers)
    return architecture == "qwen3" and len(layers) == 1


def matrix_kind(tensor: str) -> str:
    return re.sub(r"^((enc|dec)\.)?blk\.\d+\.|\.weight(\.lora_[ab])?$", "", tensor)


def applies_adapter(architecture: str, kind: str) -> bool:
    """For where the runtime can't be asked."""
    direct = (kinds for graphs, kinds in DIRECT.items() if re.fullmatch(graphs, architecture))
    return bool(ADAPTED.fullmatch(kind)) and not any(re.fullmatch(kinds, kind) for kinds in direct)


def may_be_idle(tensor: str) -> bool:
    """Whether a graph can rightly do without it: a rope's factors go by the context's size, and some layers share."""
    return bool(re.search(r"^rope_f|\.nextn\.|^blk\.[2-9]\d\.attn_(k|v|k_norm)\.weight$|\.input_scale$", tensor))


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


# What a few converters read of a checkpoint, beside its configs and its tokenizer.
FILES_READ = (
    "calibration.json", "hadamard_packing.json", "lev_release.json", "mtl_tokenizer.json", "score_bias.json",
    "superbpe8192.json",
)  # fmt: skip
WEIGHTS_READ = ("decision_head.safetensors", "joint_head.safetensors", "readout.safetensors")
FOLDERS_READ = re.compile(r"additional_chat_templates|(audio_|speech_)?tokenizer|embeddings|encoder|vae|1_Dense")
