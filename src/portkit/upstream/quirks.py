"""Lists the special cases that llama.cpp and MLX hard-code for some model families or backends, from their source."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# These scale attention by the head size, except with exactly this many layers, when they use hidden size / heads.
SCALE_BY_WIDTH = {"gemma2": 46, "gemma3": 62}
# The matrices that graphs multiply through the LoRA-aware path. `make sweep` compares this and DIRECT with the runtime.
ADAPTED = re.compile(
    r"token_embd|output|attn_(q|k|v|qkv|gate|qkv_gate|output)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?"
    r"|ffn_gate_inp(_shexp)?|ssm_(in|out|x|dt|alpha|beta|ba|beta_alpha\w*)|shortconv\.(in|out)_proj"
    r"|inp_gate|proj|laurel_[lr]|altup_(predict|correct)_coef|attn_([kv]_conv_proj|rel|sink_proj)"
    r"|time_mix_(key|value|receptance|gate|output)|channel_mix_(key|value|receptance)"
    r"|(hc_attn|hc_ffn|output_hc)_(up|down(_inject)?)|ffn_router_(fc[12]|out)"
    r"|loop_(ffn|[qkv])_ctrl_(down|forget|gain)|indexer\.[qk]_proj"
)
# The graphs that multiply some of those matrices directly, and so ignore a LoRA on them.
DIRECT = {
    r"bailingmoe3|deepseek[2-9].*|glm-dsa|glm5.*|hy.v4|kimi.*|mistral.?(large)?4|plm|xing.*": (
        r"output|attn_(q|k|v|qkv|gate)|ssm_.*"
    ),
    r"dots3note": r"output|attn_(q|k|v|qkv)",
    r"bailingmoe3|deepseek4.*|glm5.*|kimi.*": r"attn_output",
    r"kimi-k31?": r"ffn_(gate|up|down)(_shexp)?|ffn_gate_inp",
    r"clef|granite.?switch|metis.*": r"(?!ffn_(gate|up|down)_(exps|shexp)$).*",
}
# Upstream's converter can write a sliding window for these, but their graphs ignore it.
DROPS_WINDOW = ("phi3", "phimoe", "deepseek2", "deepseek2-ocr", "deepseek32", "glm-dsa", "hy_v4", "xing4_0")
FIXED_WINDOW = {"llama4": 8192, "smallthinker": 4096}
# These have a sliding window only with exactly this many layers. Their full-attention layers then skip RoPE.
WINDOW_AT_DEPTH = {"exaone4": 64}
# If the file lists no sliding layers, the last of every N layers has full attention (in FULL_FIRST, the first).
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
# The tensors of each layer whose bias these require.
NEEDS_BIASES = {
    **dict.fromkeys(("jais2", "starcoder2"), ("attn_output", "ffn_up", "ffn_down")),
    **dict.fromkeys(("falcon-h1", "granitehybrid", "jamba", "mamba", "mamba2"), ("ssm_conv1d",)),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), ("ssm_conv1d",)),
    "gptneox": ("attn_qkv", "attn_output"),
    "gpt-oss": ("attn_output",),
}
# From this layer on, these reuse an earlier layer's KV cache, but still require the layer's own tensors.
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
YARN_BETAS = (32.0, 1.0)  # what the other architectures always use. All of them round the ends of the ramp.
# Without expert_gating_func, these assume softmax or abort.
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
# The graphs whose activation is not the default of the family's config in transformers.
ACTIVATIONS = {"bitnet": "silu"}
# Why no GGUF of these model types computes what transformers does.
CANNOT_EXPRESS = {
    "bitnet": "llama.cpp's BitNet uses SiLU, and the published model squared ReLU (hidden_act = relu2).",
    "phimoe": "llama.cpp runs PhiMoE with RMSNorm and softmax routing, and the model has LayerNorm and SparseMixer.",
}
# Whether these normalise the weights of the chosen experts, whatever the file says.
NORMALISES_EXPERTS = {"qwen2moe": False, "olmoe": False, "qwen3moe": True, "lfm2moe": True}
# The sizes (minimum, maximum) by which the runtime detects a specific model. It then assumes the settings in GUESSED.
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

# The graphs that can score a text by the softmax of two tokens' logits at its end.
SCORES_BY_TOKENS = ("Qwen3ForCausalLM", "Qwen3VLForConditionalGeneration")
# The converters that copy MXFP4 experts into the GGUF, by the start of the class's name, each with its quant_method.
KEEPS_MXFP4 = {"GptOss": "mxfp4", "KimiK3": "compressed-tensors", "DeepseekV4": "fp8", "MiMoV2": "fp8"}

# The families whose tensors mlx-lm rearranges, and that were compared with it, each with its names for expert tensors.
MLX_LAYOUTS: dict[str, dict[str, str]] = {
    **{family: {} for family in ("glm4_moe", "lfm2", "mamba2", "olmoe", "qwen2_moe", "qwen3_moe")},
    **{family: {} for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next")},
    "mixtral": {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "nemotron_h": {"fc1": "up_proj", "fc2": "down_proj"},
}
# mlx-lm stores these families' norm weights plus 1, whereas transformers adds the 1 at run time.
MLX_ADDS_ONE = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
MLX_NORMS = re.compile(r"(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight$")


def needs_gating(architecture: str, layers: int, tokens: int) -> bool:
    """Return whether the file must state that a router uses a sigmoid. The runtime detects GLM 4.7 Flash by size.

    `architecture` is the GGUF's name for it, `layers` the number of layers, and `tokens` the vocabulary size.
    """
    return architecture in NEEDS_GATING and not (
        architecture == "deepseek2" and layers in (47, 48) and tokens == 154880
    )


def needs_query_rank(architecture: str, layers: int, tokens: int) -> bool:
    """Return whether the runtime requires q_lora_rank. It detects the models that have none by their sizes.

    `architecture` is the GGUF's name for it, `layers` the number of layers, and `tokens` the vocabulary size.
    """
    return architecture in ("deepseek2", "mistral4") and layers not in (26, 27) and (layers, tokens) != (48, 128256)


def runtime_window(architecture: str, layers: int, stated: int | None) -> int:
    """Return the size of the sliding window or attention chunk that the runtime uses, or 0 for none.

    `architecture` is the GGUF's name for it, `layers` the number of layers, and `stated` the window in the file.
    """
    if architecture in DROPS_WINDOW or layers != WINDOW_AT_DEPTH.get(architecture, layers):
        return 0
    if stated is None:
        return FIXED_WINDOW["llama4"] if architecture == "llama4" else 0
    return stated and FIXED_WINDOW.get(architecture, stated)


def safe_context(wanted: int, used: int) -> int | None:
    """Return the longest context at which the windows `wanted` and `used` agree, or None for any. 0 means no window."""
    return None if wanted == used else min(size for size in (wanted, used) if size)


def sliding_layers(architecture: str, layers: int, stated: int | list[bool] | None) -> list[bool] | None:
    """Return whether the runtime gives each layer a sliding window, or None if `architecture` takes no pattern.

    `layers` is the number of layers, and `stated` the file's pattern: a period, or a flag for each layer.
    """
    if architecture not in WINDOW_PERIOD:
        return None
    if isinstance(stated, list):
        return stated
    period = WINDOW_PERIOD[architecture] if stated is None else stated
    return [not period or (layer + (architecture not in FULL_FIRST)) % period != 0 for layer in range(layers)]


def attention_scalar(architecture: str, layers: int, width: int, heads: int, head_size: int) -> int | None:
    """Return the number whose square root divides the attention scores, or None unless the family's configs set one."""
    if architecture not in SCALE_BY_WIDTH:
        return None
    return width // heads if layers == SCALE_BY_WIDTH[architecture] else head_size


def fixed_temperature(architecture: str, settings: Mapping[str, Any], context: int) -> list[tuple[str, Any, Any]]:
    """Return (key, config's value, runtime's value) for each Llama 4 attention temperature setting that is ignored.

    The list is empty if `context` is too short for the temperature to apply.
    """
    used = {"attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1}
    stated = {key: settings.get(key, value) for key, value in used.items()}
    stated["attn_temperature_tuning"] = tuned = bool(stated["attn_temperature_tuning"])
    if architecture != "llama4" or context < min(stated["floor_scale"] if tuned else 8192, 8192):
        return []
    return [(key, stated[key], value) for key, value in used.items() if stated[key] != value]


def runs_dense(architecture: str, layers: list[tuple[int, int, bool]]) -> bool:
    """Return whether `architecture` can run these linear `layers` after pooling. Each is (outputs, inputs, biased)."""
    if architecture == "gemma-embedding":
        return len(layers) <= 2 and layers[-1][0] == layers[0][1] and not any(biased for *_, biased in layers)
    return architecture == "qwen3" and len(layers) == 1


def matrix_kind(tensor: str) -> str:
    return re.sub(r"^((enc|dec)\.)?blk\.\d+\.|\.weight(\.lora_[ab])?$", "", tensor)


def applies_adapter(architecture: str, kind: str) -> bool:
    """Return whether the runtime applies a LoRA to this kind of matrix. Use it when the runtime can't be queried."""
    direct = (kinds for graphs, kinds in DIRECT.items() if re.fullmatch(graphs, architecture))
    return bool(ADAPTED.fullmatch(kind)) and not any(re.fullmatch(kinds, kind) for kinds in direct)


def may_be_unused(tensor: str) -> bool:
    """Return whether a graph may leave a tensor unused: RoPE factors vary by context, and some layers share KV."""
    return bool(re.search(r"^rope_f|\.nextn\.|^blk\.[2-9]\d\.attn_(k|v|k_norm)\.weight$|\.input_scale$", tensor))


def harmless_name(name: str, model_type: str, strips_spaces: bool) -> str:
    """Return a model name that has the right effect on the tokenizer.

    With "phi3" or "phi-3" in the name, the runtime strips the spaces after special tokens, wrongly for Phi-4.
    """
    phi3 = re.compile("(phi)-?3", re.IGNORECASE)
    if strips_spaces and phi3.search(model_type):
        return name if phi3.search(name) else f"{name} ({model_type})"
    return name.replace("phi3", "phi") if name == model_type else phi3.sub(r"\1_3", name)


def hardcoded_stops(tree: Path) -> set[str]:
    """Return the token texts at which the runtime always stops, whatever the metadata says."""
    source = (tree / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    listing = source.partition("special_eog_ids.clear();")[2].partition("special_eog_ids.insert(t.second)")[0]
    return set(re.findall(r'^\s*\|\| t\.first == "(.+?)"', listing, re.MULTILINE))


def has_ollama_renderer(architecture: str) -> bool:
    """Return whether Ollama builds this architecture's prompts with code of its own, whatever template it is given."""
    return architecture in ("gemma4", "laguna") or architecture.startswith("nemotron_h")


def unlisted_unsupported_op(backend: str, operation: Mapping[str, object]) -> str | None:
    """Describe an operation that a backend's source rejects but its table has no test case for; or return None."""
    if (backend, operation["op"], operation.get("v")) == ("ET", "ROPE", 2):
        return "ROPE (on a view at an offset, as K is in a joined QKV)"
    return None


def without_small_difference(config: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return the config without a low-impact setting that the runtime ignores, and that setting (or None).

    gpt-oss's YaRN ramp ends between two frequencies, and the runtime rounds it outwards. That is a mean KL of about
    1e-5, but it flips some choices of experts, which would hide any other fault. So references are run without it.
    """
    key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    rope = config.get(key) or {}
    published = config.get("model_type") == "gpt_oss" and rope.get("original_max_position_embeddings") == 4096
    if published and rope.get("truncate") is False:
        return config | {key: rope | {"truncate": True}}, f"{key}.truncate = false"
    return config, None


# Extra files that a few converters read from a checkpoint, besides its configs and its tokenizer.
FILES_READ = (
    "calibration.json", "hadamard_packing.json", "lev_release.json", "mtl_tokenizer.json", "score_bias.json",
    "superbpe8192.json",
)  # fmt: skip
WEIGHTS_READ = ("decision_head.safetensors", "joint_head.safetensors", "readout.safetensors")
FOLDERS_READ = re.compile(r"additional_chat_templates|(audio_|speech_)?tokenizer|embeddings|encoder|vae|1_Dense")
# The families that transformers adopted from their publisher's code: the start of the class names in lower case, and
# the files that the publisher's checkpoints name in auto_map.
ADOPTED_CODE = {
    "afmoe": ("modeling_afmoe",), "bitnet": ("modeling_bitnet",), "cohere": ("modeling_cohere",),
    "dbrx": ("modeling_dbrx",), "deepseekv2": ("modeling_deepseek",), "deepseekv3": ("modeling_deepseek",),
    "dots1": ("modeling_dots1",), "ernie4_5": ("modeling_ernie4_5",), "ernie4_5_": ("modeling_ernie4_5",),
    "ernie4_5_moe": ("modeling_ernie4_5_moe",), "eurobert": ("modeling_eurobert",), "falcon": ("modeling_falcon",),
    "hunyuandensev1": ("hunyuan", "modeling_hunyuan"), "hunyuanmoev1": ("hunyuan", "modeling_hunyuan"),
    "jamba": ("modeling_jamba",), "kimilinear": ("modeling_kimi",), "laguna": ("modeling_laguna",),
    "lfm2": ("modeling_lfm2",), "mimov2flash": ("modeling_mimo_v2_flash",), "minicpm3": ("modeling_minicpm",),
    "minimaxm2": ("modeling_minimax_m2",), "mpt": ("modeling_mpt",), "nemotronh": ("modeling_nemotron_h",),
    "nomicbert": ("modeling_hf_nomic_bert",), "phi": ("modeling_phi",), "phi3": ("modeling_phi3",),
    "phimoe": ("modeling_phimoe",), "solaropen": ("modeling_solar_open",), "stablelm": ("modeling_stablelm",),
    "youtu": ("modeling_youtu",),
}  # fmt: skip
