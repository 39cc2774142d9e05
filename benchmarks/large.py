"""Checkpoints of any depth with random weights that keep their outputs sane, for measuring growth."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

VOCAB = 49152  # SmolLM2's
Shapes = dict[str, tuple[int, ...]]


def _mlp(prefix: str, width: int, inner: int) -> Shapes:
    return {
        f"{prefix}.gate_proj": (inner, width),
        f"{prefix}.up_proj": (inner, width),
        f"{prefix}.down_proj": (width, inner),
    }


def _attention(width: int, keys: int) -> Shapes:
    shapes = {"q": (4096, width), "k": (keys, width), "v": (keys, width), "o": (width, 4096)}
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    return norms | {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}


def dense(folder: Path, tokenizer: Path, layers: int, width: int = 4096) -> Path:
    """A Llama with an 8B's layers, of 436 MB each, or with narrower ones."""
    settings = dict(hidden_size=width, intermediate_size=(inner := width * 7 // 2), num_key_value_heads=8, head_dim=128)
    return _write(folder, tokenizer, layers, _attention(width, 1024) | _mlp("mlp", width, inner), settings)


def mixture(folder: Path, tokenizer: Path, layers: int) -> Path:
    """A Qwen3 MoE with the 30B-A3B's layers, of 1.2 GB each: 128 experts, of which a token uses 8."""
    settings = dict(
        architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", hidden_size=2048, intermediate_size=6144,
        num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
        norm_topk_prob=True,
    )  # fmt: skip
    layer = _attention(2048, 512) | {"self_attn.q_norm": (128,), "self_attn.k_norm": (128,), "mlp.gate": (128, 2048)}
    for expert in range(128):
        layer |= _mlp(f"mlp.experts.{expert}", 2048, 768)
    return _write(folder, tokenizer, layers, layer, settings)


def _write(folder: Path, tokenizer: Path, layers: int, layer: Shapes, settings: dict[str, object]) -> Path:
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    (width,) = layer["input_layernorm"]
    pool = (torch.randn(VOCAB * width + 2**20) * 0.7 * width**-0.5).bfloat16()

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        values = pool[int(torch.randint(2**20, ())) :][: torch.Size(shape).numel()].view(shape)
        return 1 + 8 * values if len(shape) == 1 else values.clone()

    shards = [{"lm_head": (VOCAB, width), "model.embed_tokens": (VOCAB, width), "model.norm": (width,)}]
    shards += [{f"model.layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(layers)]
    weight_map = {}
    for number, shapes in enumerate(shards, 1):
        tensors = {f"{name}.weight": draw(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / (file := f"model-{number:05d}-of-{len(shards):05d}.safetensors"))
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    sizes = dict(num_hidden_layers=layers, num_attention_heads=32, tie_word_embeddings=False)
    config = json.loads((tokenizer / "config.json").read_text()) | sizes | settings
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    return folder
