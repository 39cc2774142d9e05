"""More checkpoints that the formats' own libraries write, each with a reference/ that the same library has decoded.

It is run as a script, with those libraries on the path: quantizers.py FOLDER NAME...
"""

import copy
import importlib.machinery
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers as tf

from tests.inputs import reported
from tests.inputs.formats import linears
from tests.support import edit_json


def write(out, encode, config, model=None):
    """`encode` takes a linear layer, and returns its stored parts and the weight that the library decodes them to."""
    model = model or reported.tiny(hidden_size=128, initializer_range=0.1)
    tensors = dict(model.state_dict())
    for name, layer in linears(model):
        del tensors[f"{name}.weight"]
        parts, decoded = encode(copy.deepcopy(layer))
        tensors |= {f"{name}.{part}": each.clone() for part, each in parts.items()}
        layer.weight.data = decoded.detach().float().contiguous()
    shutil.copytree(reported.save(out / "reference", model), out / "model")
    reported.write_weights(out / "model", tensors)
    edit_json(out / "model/config.json", quantization_config=config)


def gptqmodel(out, bits=4, form="gptq", desc_act=False):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import GPTQConfig
    from gptqmodel.utils import model as layouts

    config = GPTQConfig(bits=bits, group_size=32, sym=False, desc_act=desc_act, act_group_aware=False, format=form)

    def encode(layer):
        rows, columns = layer.weight.shape
        groups = (torch.randperm(columns) if desc_act else torch.arange(columns)) // 32
        zeros = torch.randint(2**bits, (rows, columns // 32)).float()
        scales = (0.1 + 0.1 * torch.rand(zeros.shape)).div(2**bits).half().float()
        layer.weight.data = (torch.randint(2**bits, (rows, columns)) - zeros[:, groups]) * scales[:, groups]
        sizes = dict(in_features=columns, out_features=rows, bias=False, pack_dtype=torch.int32)
        packed = TorchLinear(bits=bits, group_size=32, sym=False, desc_act=desc_act, **sizes)
        packed.pack_original(layer, scales, zeros, groups.int())
        if form == "gptq":
            layouts.convert_gptq_v2_to_v1_format_module(packed, config)
        parts = {name: getattr(packed, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
        if form == "gptq":
            layouts.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
        packed.optimize = lambda *_, **__: None  # it would compile the decoder
        packed.post_init()
        packed.scales = packed.scales.float()
        return parts, packed.dequantize_weight().T

    write(out, encode, json.loads(json.dumps(config.to_dict())))


def gptqmodel_fp8(out, method, block=None):
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.quantization.config import FP8Config

    options = dict(weight_scale_method=method, weight_block_size=block)

    def encode(layer):
        sizes = dict(in_features=layer.in_features, out_features=layer.out_features, bias=False)
        packed = TorchFP8Linear(bits=8, group_size=-1, sym=True, desc_act=False, **sizes, **options)
        packed.pack_original(layer, None, None)
        return packed.state_dict(), packed.dequantize_weight(dtype=torch.float32).T

    write(out, encode, json.loads(json.dumps(FP8Config(**options).to_dict())))


def auto_round(out, form, **options):
    """A whole run of AutoRound without tuning. Its own quantized weights are the reference."""
    sys.modules["datasets"] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("datasets", None))  # unused
    from auto_round import AutoRound

    reported.save(out / "plain", reported.tiny(hidden_size=128, initializer_range=0.1))

    def run():
        model, tokenizer = (each.from_pretrained(out / "plain") for each in (tf.AutoModelForCausalLM, tf.AutoTokenizer))
        return AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, amp=False, low_cpu_mem_usage=False, **options)

    rounded = run().quantize()[0].state_dict()
    if options.get("scheme") == "MXFP4":  # that run has packed its weights already
        from auto_round.data_type.mxfp import quant_mx

        rounded = tf.AutoModelForCausalLM.from_pretrained(out / "plain").state_dict()
        rounded |= {name: quant_mx(rounded[name], 4, 32, data_type="mx_fp4")[0] for name in rounded if "_proj" in name}
    run().quantize_and_save(str(out / "saved"), format=form)
    next((out / "saved").rglob("config.json")).parent.rename(out / "model")
    reported.write_small_tokenizer(out / "model")
    shutil.copytree(out / "plain", out / "reference")
    reported.write_weights(out / "reference", rounded)


def modelopt(out, algorithm):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization import qtensor

    def encode(layer):
        weight = layer.weight.data
        if algorithm == "MXFP8":
            levels, scale = qtensor.MXFP8QTensor.quantize(weight)
            return dict(weight=levels._quantized_data, weight_scale=scale), levels.dequantize(scale=scale)
        if algorithm == "NVFP4":
            levels, scale, overall = qtensor.NVFP4QTensor.quantize(weight, 16)
            decoded = levels.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
            return dict(weight=levels._quantized_data, weight_scale=scale, weight_scale_2=overall), decoded
        levels, scale = qtensor.MXFP4QTensor.quantize(weight, 32)
        decoded = levels.dequantize(scale=scale, block_sizes={-1: 32})
        return dict(weight=levels._quantized_data, weight_scale=scale.reshape(len(weight), -1)), decoded

    settings = dict(quant_algo=algorithm, group_size=16 if algorithm == "NVFP4" else 32, exclude_modules=["lm_head"])
    sidecar = dict(producer=dict(name="modelopt"), quantization=settings)
    write(out, encode, convert_hf_quant_config_format(sidecar))
    (out / "model/hf_quant_config.json").write_text(json.dumps(sidecar))


def compressed_mx(out, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    model = copy.deepcopy(plain := reported.tiny(hidden_size=128, initializer_range=0.1))
    groups = {"group_0": q.preset_name_to_scheme(preset, ["Linear"])}
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for _, layer in linears(model):
        blocks = layer.weight.data.unflatten(1, (-1, 32))
        layer.weight_scale.data = calculate_qparams(blocks.amin(-1), blocks.amax(-1), groups["group_0"].weights)[0]
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    reported.save(out / "model", plain)
    reported.write_weights(out / "model", model.state_dict())
    compressor.update_config(out / "model")
    compressor.decompress_model(model)
    for name, layer in linears(model):
        plain.get_submodule(name).weight.data = layer.weight.data.float()
    reported.save(out / "reference", plain)


def bitnet(out, linear_class, mode):
    """A layer of transformers' gives its own weight when it is run on the identity, which its rounding leaves alone."""
    from transformers.integrations import bitnet as layers

    def encode(layer):
        (rows, columns), scale = layer.weight.shape, layer.weight.abs().mean().detach()
        levels = (layer.weight.data / scale).round().clamp(-1, 1)
        if mode == "online":
            module, parts = (
                layers.AutoBitLinear(columns, rows, False, online_quant=True),
                dict(weight=layer.weight.data),
            )
            module.weight = layer.weight
        else:
            divides = linear_class == "bitlinear"
            parts = dict(
                weight=layers.pack_weights(levels.clone()), weight_scale=(1 / scale if divides else scale)[None]
            )
            module = (layers.BitLinear if divides else layers.AutoBitLinear)(columns, rows, False, dtype=torch.float32)
            module.load_state_dict(parts if divides else parts | dict(weight=levels))
        with torch.compiler.set_stance("force_eager"):
            return parts, module(torch.eye(columns)).T

    write(out, encode, tf.BitNetQuantConfig(linear_class=linear_class, quantization_mode=mode).to_dict())


def gpt_oss(out):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rope = dict(rope_type="default", rope_theta=1e4)  # llama.cpp only comes close to the published one
    sizes = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=96, rope_parameters=rope)
    tensors = dict((model := reported.tiny(tf.GptOssConfig, **sizes)).state_dict())
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    shutil.copytree(reported.save(out / "reference", model), out / "model")
    reported.write_weights(out / "model", tensors)
    edit_json(out / "model/config.json", quantization_config=tf.Mxfp4Config(["lm_head"]).to_dict())


BY_TRANSFORMERS = {
    "gpt-oss": gpt_oss,
    "bitnet-packed": partial(bitnet, linear_class="bitlinear", mode="offline"),
    "bitnet-multiplied": partial(bitnet, linear_class="autobitlinear", mode="offline"),
    "bitnet-online": partial(bitnet, linear_class="autobitlinear", mode="online"),
}
CASES = {
    **BY_TRANSFORMERS,
    **{f"gptq-{bits}": partial(gptqmodel, bits=bits) for bits in (2, 4, 8)},
    "gptq-v2": partial(gptqmodel, form="gptq_v2"),
    "gptq-reordered": partial(gptqmodel, desc_act=True),
    **{f"gptqmodel-fp8-{each}": partial(gptqmodel_fp8, method=each) for each in ("tensor", "row")},
    "gptqmodel-fp8-block": partial(gptqmodel_fp8, method="block", block=[32, 32]),
    **{f"modelopt-{each}": partial(modelopt, algorithm=each) for each in ("MXFP8", "MXFP4", "NVFP4")},
    **{f"ct-{each}": partial(compressed_mx, preset=each) for each in ("MXFP4A16", "MXFP8A16")},
    "auto-round": partial(auto_round, form="auto_round", group_size=32),
    "auto-round-asymmetric": partial(auto_round, form="auto_round", group_size=32, sym=False),
    "auto-round-as-awq": partial(auto_round, form="auto_awq", group_size=32, sym=False),
    "auto-round-2-bit": partial(auto_round, form="auto_round", bits=2, group_size=32, sym=False),
    "auto-round-mixed": partial(
        auto_round, form="auto_round", group_size=32, layer_config={"down_proj": dict(bits=8, group_size=64)}
    ),
    "auto-round-as-gptq": partial(auto_round, form="auto_gptq", group_size=32),
    "auto-round-mxfp4": partial(auto_round, form="auto_round", scheme="MXFP4"),
}

if __name__ == "__main__":
    for case in sys.argv[2:]:
        torch.manual_seed(0)
        CASES[case](Path(sys.argv[1], case))
