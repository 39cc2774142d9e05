"""Random weights in the exact shape of Nemotron-H-4B-Base-8K: 311 tensors, 9 GB of bf16."""

import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np
import torch

PATTERN = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
HIDDEN, FFN, VOCAB, HEADS, INNER, CONV = 3072, 12288, 131072, 112, 7168, 9216
MIXERS = {
    "M": {
        "A_log": [HEADS],
        "D": [HEADS],
        "dt_bias": [HEADS],
        "conv1d.bias": [CONV],
        "conv1d.weight": [CONV, 1, 4],
        "in_proj.weight": [INNER + CONV + HEADS, HIDDEN],
        "norm.weight": [INNER],
        "out_proj.weight": [HIDDEN, INNER],
    },
    "-": {"up_proj.weight": [FFN, HIDDEN], "down_proj.weight": [HIDDEN, FFN]},
    "*": {
        "q_proj.weight": [4096, HIDDEN],
        "k_proj.weight": [1024, HIDDEN],
        "v_proj.weight": [1024, HIDDEN],
        "o_proj.weight": [HIDDEN, 4096],
    },
}


def write_shard(path: Path, shapes: dict[str, list[int]], pool: np.ndarray) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for number, shape in enumerate(shapes.values()):
            left = math.prod(shape)
            while left:
                piece = pool[number * 7 : number * 7 + left]
                out.write(piece.data)
                left -= len(piece)


def make(out: Path, tokenizer: Path, pattern: str = PATTERN, vocabulary: int = VOCAB) -> Path:
    out.mkdir(parents=True)
    shapes = {"backbone.embeddings.weight": [vocabulary, HIDDEN]}
    for layer, kind in enumerate(pattern):
        shapes[f"backbone.layers.{layer}.norm.weight"] = [HIDDEN]
        shapes |= {f"backbone.layers.{layer}.mixer.{name}": shape for name, shape in MIXERS[kind].items()}
    shapes |= {"backbone.norm_f.weight": [HIDDEN], "lm_head.weight": [vocabulary, HIDDEN]}
    torch.manual_seed(0)
    pool = (torch.randn(1 << 24) * 0.02).bfloat16().view(torch.int16).numpy()
    names, weight_map = list(shapes), {}
    for number, part in enumerate((names[: len(names) // 2], names[len(names) // 2 :]), 1):
        shard = f"model-{number:05d}-of-00002.safetensors"
        write_shard(out / shard, {name: shapes[name] for name in part}, pool)
        weight_map |= dict.fromkeys(part, shard)
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = dict(
        architectures=["NemotronHForCausalLM"],
        model_type="nemotron_h",
        torch_dtype="bfloat16",
        hybrid_override_pattern=pattern,
        num_hidden_layers=len(pattern),
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        vocab_size=vocabulary,
        num_attention_heads=32,
        num_key_value_heads=8,
        attention_head_dim=128,
        mamba_num_heads=HEADS,
        mamba_head_dim=64,
        n_groups=8,
        ssm_state_size=128,
        conv_kernel=4,
        expand=2,
        chunk_size=128,
        max_position_embeddings=8192,
        layer_norm_epsilon=1e-5,
        rms_norm_eps=1e-5,
        mlp_hidden_act="relu2",
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    (out / "config.json").write_text(json.dumps(config, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copy(tokenizer / name, out)
    return out
