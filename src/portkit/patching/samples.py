"""Builds tiny valid checkpoints, which a patch's `fixed` modifies to trigger its defect and then converts."""

import json
from typing import Any

from portkit.checkpoint.tokenizer import sentencepiece
from portkit.checkpoint.tokenizer.vocabulary import FLAGS, read_vocabulary
from portkit.patching.trials import Sample, weight

WIDTH, TOKENS, EXPERTS = 64, 264, 2
SPECIAL = ("<unk>", "<s>", "</s>")
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": WIDTH // 2,
    "max_position_embeddings": 128,
    "vocab_size": TOKENS,
}
# Settings that other families' converters require, under each family's key names.
DIALECTS = {
    **dict.fromkeys(("n_embd", "d_model", "query_pre_attn_scalar"), WIDTH),
    **dict.fromkeys(("n_ctx", "n_positions", "max_seq_len", "sliding_window"), 128),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), 1e-5),
    **dict.fromkeys(("rotary_pct", "partial_rotary_factor"), 0.5),
    **dict.fromkeys(("n_head", "n_heads", "num_query_groups"), 2),
    **dict.fromkeys(("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"), 16),
    "final_logit_softcapping": 30.0,
    "use_parallel_residual": True,
}


def family(architecture: str, **config: Any) -> Sample:
    """Return a weightless sample of `architecture`, with `config` overriding the default settings.

    Its model_type is a dummy, so that upstream sees the same config under any version of transformers.
    """
    base = {"architectures": [architecture], "model_type": "trial", **SIZES, **DIALECTS}
    if architecture.startswith("Gemma2"):  # Gemma 3's converter refuses it
        base["attn_logit_softcapping"] = 50.0
    return Sample({"config.json": base | config})


def llama(**config: Any) -> Sample:
    tensors = {"model.embed_tokens.weight": weight(TOKENS, WIDTH), "model.norm.weight": weight(WIDTH)}
    return Sample({}, tensors).with_config(architectures=["LlamaForCausalLM"], model_type="llama", **SIZES | config)


def gpt2(**config: Any) -> Sample:
    sample = family("GPT2LMHeadModel", model_type="gpt2", **config)
    return sample.with_tensors({"transformer.wte.weight": weight(TOKENS, WIDTH)})


def nemotron_h(**config: Any) -> Sample:
    """Return a Nemotron-H sample with three layers: Mamba, experts and attention."""
    settings = {
        "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "hybrid_override_pattern": "ME*",
        "num_hidden_layers": 3, "mamba_num_heads": 2, "mamba_head_dim": WIDTH, "ssm_state_size": 16, "n_groups": 1,
        "conv_kernel": 4, "n_routed_experts": EXPERTS, "num_experts_per_tok": 1, "n_shared_experts": 1, "n_group": 1,
        "moe_intermediate_size": WIDTH, "moe_shared_expert_intermediate_size": WIDTH, "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }  # fmt: skip
    tensors = {
        "backbone.embeddings.weight": weight(TOKENS, WIDTH),
        "backbone.layers.2.mixer.q_proj.weight": weight(WIDTH, WIDTH),
        "backbone.norm_f.weight": weight(WIDTH),
    }
    for expert in range(EXPERTS):
        for sign, name in ((1, "up_proj"), (-1, "down_proj")):
            tensors[f"backbone.layers.1.mixer.experts.{expert}.{name}.weight"] = sign * weight(WIDTH, WIDTH) + expert
    return Sample({}, tensors).with_config(**SIZES | settings | config)


def deepseek(**config: Any) -> Sample:
    """Return a DeepSeek V3 sample with a dense and an MoE layer, each with only the weight that shows its kind."""
    settings = {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_hidden_layers": 2,
        "first_k_dense_replace": 1, "n_routed_experts": EXPERTS, "num_experts_per_tok": 1, "n_group": 1,
        "topk_group": 1, "moe_intermediate_size": WIDTH, "num_nextn_predict_layers": 0,
    }  # fmt: skip
    tensors = {
        "model.layers.0.mlp.down_proj.weight": weight(WIDTH, WIDTH),
        "model.layers.1.mlp.gate.weight": weight(EXPERTS, WIDTH),
    }
    return Sample({"config.json": SIZES | settings | config}, tensors)


def mamba_hybrid(name: str, model_type: str, **config: Any) -> Sample:
    """Return a weightless two-layer sample of the Mamba hybrid `{name}ForCausalLM`."""
    mamba = {"mamba_n_heads": 2, "mamba_d_head": WIDTH, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_expand": 2}
    return family(f"{name}ForCausalLM", model_type=model_type, num_hidden_layers=2, mamba_d_conv=4, **mamba, **config)


def qwen3_5() -> Sample:
    """Return a weightless Qwen3.5 sample with one linear-attention layer and one draft (MTP) layer."""
    heads = {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    sizes = {f"linear_{kind}_head_dim": WIDTH // 2 for kind in ("key", "value")}
    layers = {"layer_types": ["linear_attention"], "mtp_num_hidden_layers": 1, "linear_conv_kernel_dim": 4}
    return family("Qwen3_5ForCausalLM", **heads, **sizes, **layers)


def t5() -> Sample:
    sizes = {"d_ff": WIDTH, "d_kv": WIDTH // 2, "num_heads": 2, "relative_attention_num_buckets": 8}
    return family("T5ForConditionalGeneration", model_type="t5", num_layers=1, decoder_start_token_id=0, **sizes)


def gemma3_tower() -> Sample:
    """Return a Gemma 3 sample that is converted with --mmproj. An image has 16 patches, and 4 tokens."""
    tower = SIZES | {"model_type": "siglip_vision_model", "image_size": 56, "patch_size": 14}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "trial", "mm_tokens_per_image": 4}
    files = {
        "config.json": config | {"text_config": SIZES, "vision_config": tower},
        "preprocessor_config.json": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }
    return Sample(files, {"vision_tower.vision_model.post_layernorm.weight": weight(WIDTH)}, flags=("--mmproj",))


def unigram(sample: Sample) -> Sample:
    """Return `sample` with a Unigram tokenizer, stored in tokenizer.json with no SentencePiece file."""
    table = [[text, -1.0] for text in (*SPECIAL, "▁", "a", "b")]
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    return _with_tokenizer(sample, [], {"type": "Unigram", "unk_id": 0, "vocab": table}, pre_tokenizer=step)


def wordpiece(sample: Sample) -> Sample:
    """Return `sample` with a WordPiece tokenizer that has no normalizer."""
    model = {"type": "WordPiece", "unk_token": SPECIAL[0], "continuing_subword_prefix": "##"}
    sample = _with_tokenizer(sample, ["a", "##a"], model | {"max_input_chars_per_word": 100})
    return sample.with_hooks({"TextModel.get_vocab_base_pre": lambda *_: "default"})


def packed(sample: Sample, *modules: str, columns: int = WIDTH) -> Sample:
    """Return `sample` with `modules` added in ModelOpt's NVFP4 format, each with `columns` input features."""
    import torch

    parts = {
        "weight": (weight(WIDTH, columns // 2) * 1000).int().to(torch.uint8),
        "weight_scale": torch.full((WIDTH, columns // 16), 2.0).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.25),
    }
    tensors = {f"{module}.{part}": tensor for module in modules for part, tensor in parts.items()}
    return sample.with_tensors(tensors).with_config(
        quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"}
    )


def byte_level(sample: Sample, **model: Any) -> Sample:
    """Return `sample` with a byte-level BPE tokenizer like GPT-2's. No merges lead to its last token."""
    from tokenizers.pre_tokenizers import ByteLevel

    words = [*sorted(ByteLevel.alphabet()), "ab", "abc", "ba", "Ġa", "cab"]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model["merges"] = ["a b", "ab c", "b a", "Ġ a"]
    sample = _with_tokenizer(sample, words, model, pre_tokenizer=step, decoder=step)
    return sample.with_hooks({"TextModel.get_vocab_base_pre": lambda *_: "gpt-2"})  # upstream has no hash for it


def pieces(sample: Sample, adds_space: bool = True) -> Sample:
    """Return `sample` with a SentencePiece tokenizer, in both tokenizer.json and tokenizer.model.

    Its last token merges before the second to last. `adds_space` says whether it prepends a space to a text.
    """
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁ab", "ab"]
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first" if adds_space else "never"}
    model = {"merges": ["a b", "▁ ab"], "byte_fallback": True, "unk_token": SPECIAL[0]}
    decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, step]}
    sample = _with_tokenizer(sample, words, model, pre_tokenizer=step, decoder=decoder)
    document = sample.files["tokenizer.json"]
    vocabulary = read_vocabulary({"tokenizer.json": document}, {"tokenizer.json": json.dumps(document)}, {})
    return sample.with_files({"tokenizer.model": sentencepiece.rebuild(vocabulary)})


def with_added(sample: Sample, tokens: dict[str, bool]) -> Sample:
    """Return `sample` with `tokens` added to tokenizer.json alone. Each maps its text to whether it is special."""
    more = [_added_token(token_id, text, special) for token_id, (text, special) in enumerate(tokens.items(), TOKENS)]
    return sample.with_json("tokenizer.json", added_tokens=sample.files["tokenizer.json"]["added_tokens"] + more)


def _added_token(token_id: int, text: str, special: bool) -> dict[str, Any]:
    return FLAGS | {"id": token_id, "content": text, "special": special}


def _with_tokenizer(sample: Sample, words: list[str], model: dict[str, Any], **steps: Any) -> Sample:
    model = {"type": "BPE", "vocab": {text: token_id for token_id, text in enumerate([*SPECIAL, *words])}, **model}
    added = [_added_token(token_id, text, True) for token_id, text in enumerate(SPECIAL)]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIAL[1], "eos_token": SPECIAL[2]}
    document = {"version": "1.0", "added_tokens": added, "model": model, **steps}
    return sample.with_files({"tokenizer.json": document, "tokenizer_config.json": config})
