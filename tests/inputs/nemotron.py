"""Tiny, seeded Nemotron-H checkpoints in three config dialects, and PEFT adapters on them.

The legacy kinds are written in NVIDIA's on-disk layout; the -v5 kinds are the same weights after a transformers 5 load
and save. Every dense kind holds identical weights.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# As in the real models, heads * head_dim != hidden_size and d_inner != expand * hidden_size.
COMMON = dict(
    architectures=["NemotronHForCausalLM"],
    model_type="nemotron_h",
    torch_dtype="bfloat16",
    transformers_version="4.48.0.dev0",
    hidden_size=256,
    intermediate_size=512,
    num_attention_heads=4,
    num_key_value_heads=2,
    attention_bias=False,
    sliding_window=None,
    mamba_num_heads=12,
    mamba_head_dim=64,
    ssm_state_size=32,
    n_groups=2,
    conv_kernel=4,
    expand=2,
    chunk_size=32,
    use_conv_bias=True,
    mamba_proj_bias=False,
    use_bias=False,
    mamba_hidden_act="silu",
    mlp_hidden_act="relu2",
    mlp_bias=False,
    layer_norm_epsilon=1e-5,
    max_position_embeddings=8192,
    tie_word_embeddings=False,
    residual_in_fp32=False,
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
DENSE = dict(hybrid_override_pattern="M-M*-M-", attention_head_dim=128, rms_norm_eps=1e-5)
MOE = dict(
    hybrid_override_pattern="MEM*EME",
    head_dim=128,
    norm_eps=1e-5,
    intermediate_size=256,
    n_routed_experts=8,
    num_experts_per_tok=3,
    n_shared_experts=1,
    moe_intermediate_size=256,
    moe_shared_expert_intermediate_size=512,
    n_group=1,
    topk_group=1,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    rope_theta=10000,
    partial_rotary_factor=1.0,
)
STALE = dict(  # the defaults of transformers 5's NemotronHConfig
    n_routed_experts=8,
    num_experts_per_tok=2,
    n_shared_experts=1,
    moe_intermediate_size=7688,
    moe_shared_expert_intermediate_size=7688,
    n_group=1,
    topk_group=1,
    norm_topk_prob=True,
    routed_scaling_factor=1.0,
)
LORA = dict(  # peft refuses out_proj and conv1d on nemotron_h
    r=8,
    lora_alpha=16,
    task_type="CAUSAL_LM",
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "up_proj", "down_proj"],
)


def linear(rows, cols, gain=1.0):
    return torch.randn(rows, cols) * gain / cols**0.5


def around_one(size):
    return 1 + 0.2 * torch.randn(size)


def mlp(prefix, width, inner, gain=0.6):
    return {f"{prefix}up_proj.weight": linear(inner, width), f"{prefix}down_proj.weight": linear(width, inner, gain)}


def mixer(kind, c):
    """One layer's mixer, scaled so that each kind adds a similar amount to the residual."""
    width = c["hidden_size"]
    if kind == "-":
        return mlp("", width, c["intermediate_size"])
    if kind == "*":
        head = c.get("head_dim") or c["attention_head_dim"]
        q, kv = head * c["num_attention_heads"], head * c["num_key_value_heads"]
        return {
            "q_proj.weight": linear(q, width, 1.5),
            "k_proj.weight": linear(kv, width, 1.5),
            "v_proj.weight": linear(kv, width),
            "o_proj.weight": linear(width, q, 1.5),
        }
    if kind == "M":
        heads = c["mamba_num_heads"]
        inner = heads * c["mamba_head_dim"]
        conv = inner + 2 * c["n_groups"] * c["ssm_state_size"]
        return {
            "in_proj.weight": linear(inner + conv + heads, width),
            "conv1d.weight": 0.5 * torch.randn(conv, 1, c["conv_kernel"]),
            "conv1d.bias": 0.1 * torch.randn(conv),
            "dt_bias": -1 - 2 * torch.rand(heads),
            "A_log": 3 * torch.rand(heads) - 2,
            "D": around_one(heads),
            "norm.weight": around_one(inner),
            "out_proj.weight": linear(width, inner, 0.7),
        }
    experts, latent = c["n_routed_experts"], c.get("moe_latent_size")
    out = {
        "gate.weight": linear(experts, width),
        "gate.e_score_correction_bias": 0.1 * torch.randn(experts),
        **mlp("shared_experts.", width, c["moe_shared_expert_intermediate_size"], 0.4),
    }
    for i in range(experts):
        out |= mlp(f"experts.{i}.", latent or width, c["moe_intermediate_size"], 0.3)
    if latent:
        out |= {"fc1_latent_proj.weight": linear(latent, width), "fc2_latent_proj.weight": linear(width, latent)}
    return out


def weights(c):
    width, vocab = c["hidden_size"], c["vocab_size"]
    out = {"backbone.embeddings.weight": torch.randn(vocab, width)}
    for i, kind in enumerate(c["hybrid_override_pattern"]):
        out[f"backbone.layers.{i}.norm.weight"] = around_one(width)
        out |= {f"backbone.layers.{i}.mixer.{k}": v for k, v in mixer(kind, c).items()}
    out |= {"backbone.norm_f.weight": around_one(width), "lm_head.weight": linear(vocab, width, 4)}
    return {k: v if k.endswith("correction_bias") else v.bfloat16() for k, v in out.items()}


def copy_tokenizer(source, out):
    for name in TOKENIZER_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)


def write_legacy(out, config, tokenizer):
    vocab = json.loads((tokenizer / "config.json").read_text())["vocab_size"]
    config = {"vocab_size": vocab, "num_hidden_layers": len(config["hybrid_override_pattern"]), **config}
    tensors = weights(config)
    names, weight_map = list(tensors), {}
    for n, part in enumerate((names[: len(names) // 2], names[len(names) // 2 :]), 1):
        shard = f"model-{n:05}-of-00002.safetensors"
        save_file({k: tensors[k] for k in part}, out / shard, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(part, shard)
    index = {"metadata": {"total_size": sum(t.nbytes for t in tensors.values())}, "weight_map": weight_map}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (out / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
    copy_tokenizer(tokenizer, out)


def load(path, dtype):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(path, dtype=dtype, output_loading_info=True)
    if any(info.values()):
        raise ValueError(f"{path} does not load cleanly: {info}")
    return model


def write_resaved(out, config, tokenizer):
    with tempfile.TemporaryDirectory(dir=out) as tmp:
        write_legacy(Path(tmp), config, tokenizer)
        load(tmp, torch.bfloat16).save_pretrained(out, max_shard_size="40MB")
    copy_tokenizer(tokenizer, out)


def write_lora(out, base, options):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(load(base, torch.float32), LoraConfig(**options))
    with torch.no_grad():  # stand in for training: a fresh adapter is a no-op and proves nothing
        for name, p in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                p.normal_(std=0.05)
            elif p.requires_grad and "lora_A" not in name and "lora_embedding_B" not in name:
                p.mul_(1 + 0.2 * torch.randn_like(p))  # modules_to_save, DoRA magnitudes
    model.save_pretrained(out)


KINDS = {"dense": DENSE, "dense-stale": DENSE | STALE, "dense-v5": DENSE, "moe": MOE, "moe-v5": MOE}
KINDS["moe-stale"] = MOE | {"attention_head_dim": 128, "rms_norm_eps": 1e-5}


def make(out, kind, tokenizer, **overrides):
    out.mkdir(parents=True)
    torch.manual_seed(0)
    (write_resaved if kind.endswith("-v5") else write_legacy)(out, COMMON | KINDS[kind] | overrides, tokenizer)
    return out


def make_adapter(out, base, **options):
    torch.manual_seed(0)
    write_lora(out, base, LORA | options)
    return out
