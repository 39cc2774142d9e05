"""Checkpoints that the formats' own libraries write, each with a reference/ that the same library has decoded.

It is run as a script, with those libraries on the path: formats.py FOLDER NAME...
"""

import copy
import json
import shutil
import sys
import types
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers as tf

from tests.inputs import families, nemotron, qwen35, reported
from tests.support import CORPUS, edit_json, edit_weights, source_tokens

ODD = dict(hidden_size=96, intermediate_size=352, head_dim=24)  # so that blocks and outer blocks end part-filled


def linears(model):
    return [(name, layer) for name, layer in model.named_modules() if name.endswith("_proj")]


def bitsandbytes(out, dtype=torch.float32, **options):
    import bitsandbytes as bnb

    plain = reported.tiny(**ODD).to(dtype)
    reported.save(out / "plain", plain)
    config = tf.BitsAndBytesConfig(**options)
    model = tf.AutoModelForCausalLM.from_pretrained(out / "plain", quantization_config=config, dtype=dtype)
    reported.save(out / "model", model)
    for name, layer in linears(model):
        if config.load_in_8bit:
            values = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        plain.get_submodule(name).weight.data = values.float()
    reported.save(out / "reference", plain.float())


def four_bit(kind, double=False, **options):
    named = dict(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    return partial(bitsandbytes, **named, **options)


def awq(out, version):
    package = sys.modules["awq"] = types.ModuleType("awq")  # its own __init__ needs an older transformers
    package.__path__ = [str(Path(find_spec("bitsandbytes").origin).parents[1] / "awq")]
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.modules.linear.gemv import WQLinear_GEMV
    from awq.utils.packing_utils import dequantize_gemm

    model, size = reported.tiny(hidden_size=128, intermediate_size=192, initializer_range=0.1), 64
    tensors = dict(model.state_dict())
    for name, layer in linears(model):
        groups = layer.weight.data.unflatten(1, (-1, size))
        scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
        zeros = (-groups.amin(-1) / scales).round().clamp(0, 15)
        levels = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        layer.weight.data = ((levels - zeros[..., None]) * scales[..., None]).flatten(1)
        packed = WQLinear_GEMM.from_linear(layer, 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        layer.weight.data = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, size
        ).T.contiguous()
        if version == "gemv":  # it has no decoder for a CPU, and is given the values that GEMM's has decoded
            packed = WQLinear_GEMV.from_linear(layer, 4, size, scales=scales, zeros=zeros)
        del tensors[f"{name}.weight"]
        tensors |= packed.state_dict(prefix=f"{name}.")
    shutil.copytree(reported.save(out / "reference", model), out / "model")
    reported.write_weights(out / "model", tensors)
    config = dict(quant_method="awq", bits=4, group_size=size, zero_point=True, version=version)
    edit_json(out / "model/config.json", quantization_config=config)


def compressed(out, *weights, activations=None, dtype=torch.float32):
    """With a second entry in `weights`, that one is for the attention."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    plain = reported.tiny(hidden_size=96, intermediate_size=160, head_dim=24).to(dtype)
    model = copy.deepcopy(plain)
    schemes = [
        q.QuantizationScheme(targets=[target], weights=each, input_activations=activations)
        for target, each in zip(("Linear", "re:.*self_attn.*_proj"), weights, strict=False)
    ]
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes)}
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for _, layer in linears(model):
        args, like = layer.quantization_scheme.weights, layer.weight_scale
        reach = layer.weight.abs().max() * (0.5 + torch.rand(2, *like.shape) / 2).to(dtype)
        scale, zero = calculate_qparams(-reach[0], reach[1], args)
        like.data.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zero)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    reported.save(out / "model", plain)
    reported.write_weights(out / "model", model.state_dict())
    compressor.update_config(out / "model")
    for _, layer in linears(model):
        layer.weight_scale.data = layer.weight_scale.data.float()
    compressor.decompress_model(model)
    for name, layer in linears(model):
        plain.get_submodule(name).weight.data = layer.weight.data
    reported.save(out / "reference", plain.float())


def integers(bits, strategy, symmetric=True, **more):
    sizes = {"group": dict(group_size=32), "block": dict(block_structure=[64, 64])}.get(strategy, {})
    return dict(num_bits=bits, strategy=strategy, symmetric=symmetric, **sizes, **more)


def ct(*weights, **options):
    return lambda out: compressed(out, *weights, **options)


def mlx_logits(folder, path, **options):
    """On the two passages that tests.support.mean_kl scores."""
    import mlx.core as mx
    import mlx_lm

    model = mlx_lm.load(str(folder), **options)[0]
    model.set_dtype(mx.float32)
    ids = np.array(source_tokens(folder, CORPUS.read_text())[:256]).reshape(2, 128)
    np.savez(path, ids=ids, logits=np.array(model(mx.array(ids))))


def mlx(out, write=None, dtype="float32", **options):
    """Without `write`, it is a Llama, and gets a reference too."""
    import mlx_lm

    if write:
        write(out / "plain")
    else:
        reported.save(out / "plain", reported.tiny(num_hidden_layers=4, hidden_size=128, initializer_range=0.1))
    mlx_lm.convert(str(out / "plain"), str(out / "model"), quantize=bool(options), dtype=dtype, **options)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(out / "plain" / name, out / "model")
    mlx_logits(out / "model", out / "logits.npz")
    if not write:
        import mlx.core as mx
        from mlx.utils import tree_flatten

        model = mlx_lm.load(str(out / "model"))[0]
        model.set_dtype(mx.float32)
        values = tree_flatten(mlx_lm.utils.dequantize_model(model).parameters())
        shutil.copytree(out / "plain", out / "reference")
        reported.write_weights(out / "reference", {name: torch.tensor(np.array(each)) for name, each in values})


def family(name, older=(), **settings):
    """`older` are keys that mlx-lm insists on, as the published configs have them."""

    def write(folder):
        config = families.build(folder, name, **settings).config
        rope = getattr(config, "rope_parameters", None) or {}
        keys = {key: getattr(config, key, None) for key in ("num_experts", "head_dim")} | rope
        edit_json(folder / "config.json", **{k: v for k, v in keys.items() if v and k != "rope_type"} | dict(older))

    return write


def qwen3_5(folder, arch):
    tokenizer = reported.write_small_tokenizer(folder.parent / "tokenizer")
    qwen35.make(qwen35.Recipe(folder.parent / "made", tokenizer, arch=arch, quant="none", vision=True))
    (folder.parent / "made/model").rename(folder)

    def fuse(tensors):  # as the published ones are
        for first in [name for name in tensors if name.endswith(".experts.0.up_proj.weight") and "mtp" not in name]:
            stem = first.removesuffix(".0.up_proj.weight")
            count = sum(name.startswith(stem) for name in tensors) // 3
            gate, up, down = (
                torch.stack([tensors.pop(f"{stem}.{i}.{part}_proj.weight") for i in range(count)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}

    edit_weights(folder / "model.safetensors", fuse)


def nemotron_h(folder):
    nemotron.make(folder, "moe", reported.save(folder.parent / "tokenizer", reported.tiny()))


def mlx_adapter(out):
    import mlx.core as mx
    import mlx_lm
    from mlx.utils import tree_flatten, tree_map
    from mlx_lm.tuner.utils import linear_to_lora_layers

    mlx(out, q_bits=4, q_group_size=64)
    model, parameters = mlx_lm.load(str(out / "model"))[0], dict(rank=4, scale=10.0, dropout=0.0)
    model.freeze()
    linear_to_lora_layers(model, 3, parameters)
    trained = tree_map(lambda each: each + 0.01 * mx.random.normal(each.shape), model.trainable_parameters())
    (out / "adapter").mkdir()
    mx.save_safetensors(str(out / "adapter/adapters.safetensors"), dict(tree_flatten(trained)))
    config = dict(model=str(out / "model"), fine_tune_type="lora", num_layers=3, lora_parameters=parameters, iters=10)
    (out / "adapter/adapter_config.json").write_text(json.dumps(config))
    mlx_logits(out / "model", out / "logits.npz", adapter_path=str(out / "adapter"))


DYNAMIC, STATIC = dict(num_bits=8, strategy="token", dynamic=True), dict(num_bits=8, strategy="tensor")
FLOAT = dict(type="float")
DECODED = {
    "nf4": four_bit("nf4"),
    "nf4-double-bf16": four_bit("nf4", True, dtype=torch.bfloat16),
    "nf4-stored-as-bf16": four_bit("nf4", True, dtype=torch.bfloat16, bnb_4bit_quant_storage=torch.bfloat16),
    "fp4": four_bit("fp4"),
    "fp4-double": four_bit("fp4", True),
    "bnb-int8": partial(bitsandbytes, load_in_8bit=True),
    "awq-gemm": partial(awq, version="gemm"),
    "awq-gemv": partial(awq, version="gemv"),
    **{
        f"ct-w{bits}-{strategy}{'' if symmetric else '-asymmetric'}{name}": ct(
            integers(bits, strategy, symmetric), activations=activations
        )
        for bits, name, activations in ((4, "", None), (8, "", None), (8, "-static", STATIC), (8, "-dynamic", DYNAMIC))
        for strategy in ("group", "channel", "tensor")
        for symmetric in (True, False)
    },
    "ct-w4-bf16": ct(integers(4, "group"), dtype=torch.bfloat16),
    "ct-w3": ct(integers(3, "group", False)),
    "ct-mixed": ct(integers(4, "group"), integers(8, "channel", False)),
    "ct-mixed-fp8": ct(integers(4, "group"), integers(8, "channel", **FLOAT)),
    **{f"ct-fp8-{each}": ct(integers(8, each, **FLOAT), activations=STATIC | FLOAT) for each in ("tensor", "block")},
    **{f"ct-fp8-{each}-weights-only": ct(integers(8, each, **FLOAT)) for each in ("tensor", "channel", "group")},
    **{f"mlx-{bits}": partial(mlx, q_bits=bits, q_group_size=32) for bits in (2, 3, 5, 6, 8)},
    "mlx-4": partial(mlx, q_bits=4, q_group_size=64, dtype="float16"),
    "mlx-mixed": partial(mlx, q_group_size=64, quant_predicate="mixed_3_6", dtype="bfloat16"),
}
LINEAR = dict(
    num_hidden_layers=4, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32,
    linear_value_head_dim=32, head_dim=32,
)  # fmt: skip
LFM2 = dict(block_dim=64, block_ff_dim=128)
FAMILIES = {
    "qwen3_moe": family("qwen3_moe", dict(head_dim=16), norm_topk_prob=True),
    "qwen2_moe": family("qwen2_moe", shared_expert_intermediate_size=64),
    "mixtral": family("mixtral"),
    "olmoe": family("olmoe", num_key_value_heads=4),
    "glm4_moe": family("glm4_moe", dict(head_dim=16, rope_scaling=None)),
    "qwen3_next": family("qwen3_next", **LINEAR, shared_expert_intermediate_size=64),
    "qwen3_5": partial(qwen3_5, arch="dense"),
    "qwen3_5_moe": partial(qwen3_5, arch="moe"),
    "lfm2": family("lfm2", LFM2, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "mamba2": family("mamba2", dict(intermediate_size=128), num_heads=8, n_groups=1, state_size=16, chunk_size=32),
    "nemotron_h": nemotron_h,
}
CASES = {
    **DECODED,
    "mlx-adapter": mlx_adapter,
    "mlx-mxfp4": partial(mlx, write=family("llama"), q_mode="mxfp4"),
    **{f"mlx-{name}": partial(mlx, write=write, q_bits=8, q_group_size=32) for name, write in FAMILIES.items()},
    "mlx-float-mixtral": partial(mlx, write=family("mixtral")),
}

if __name__ == "__main__":
    for case in sys.argv[2:]:
        torch.manual_seed(0)
        CASES[case](Path(sys.argv[1], case))
