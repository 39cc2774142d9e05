"""Quantized checkpoints that are made from known weights, so that the right values come from no decoder."""

import copy

import pytest
import torch

import portkit
from tests.inputs import families, reported
from tests.support import edit_json, edit_weights, failed, mean_kl, slow


def quantized(folder, model, encode, config):
    """`model` is left with the values that the checkpoint stands for."""
    reported.save(folder, model)

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            parts, plain = encode(tensors.pop(name))
            tensors.update({name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()})
            model.get_parameter(name).data.copy_(plain)

    edit_weights(folder / "model.safetensors", change)
    edit_json(folder / "config.json", quantization_config=config)
    return folder


@pytest.mark.parametrize(("bits", "form"), [(4, "gptq"), slow(2, "gptq"), slow(8, "gptq"), slow(4, "gptq_v2")])
def test_a_gptq_zero_point_of_0(bits, form, convert, tmp_path):
    def pack(levels):
        return (levels.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)

    def encode(weight):
        rows, columns = weight.shape
        levels, zeros = torch.randint(2**bits, weight.shape), torch.randint(2**bits, (columns // 32, rows))
        zeros[:, ::5] = 0
        scales, groups = torch.full(zeros.shape, 0.25 / 2**bits), torch.arange(columns) // 32
        stored = pack(zeros) - pack(torch.ones_like(zeros)) * (form == "gptq")
        parts = dict(qweight=pack(levels).T.int(), qzeros=stored.int(), scales=scales.half(), g_idx=groups.int())
        return parts, (levels - zeros[groups].T) * scales[groups].T

    torch.manual_seed(0)
    config = dict(quant_method="gptq", bits=bits, group_size=32, sym=False, checkpoint_format=form)
    folder = quantized(tmp_path / "model", model := reported.tiny().eval(), encode, config)
    assert mean_kl(convert(folder, verify=True).path, model) <= 1e-4
    if form == "gptq":
        assert "logits" in failed(portkit.verify(convert(folder, without=["gptq_zero_points"]).path, source=folder))


def test_fp8_blocks_that_do_not_divide_the_width(convert, tmp_path):
    def encode(weight):
        levels, scale, plain = fp8(weight, 128, 128)
        return dict(weight=levels, weight_scale=scale), plain

    torch.manual_seed(0)
    weights = dict(num_bits=8, type="float", strategy="block", block_structure=[128, 128], symmetric=True)
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    config = dict(quant_method="compressed-tensors", format="float-quantized", config_groups=groups)
    model = reported.tiny(hidden_size=192, intermediate_size=256, head_dim=48, initializer_range=0.08).eval()
    folder = quantized(tmp_path / "model", model, encode, config)
    assert mean_kl(convert(folder, verify=True).path, model) <= 1e-4
    (adapted := reported.trained_lora(model)).save_pretrained(tmp_path / "adapter")
    assert mean_kl(convert(folder, merge_lora=tmp_path / "adapter").path, adapted.eval()) <= 1e-4


def fp8(weight, *block):
    """Its levels, a scale for each block of the last two axes, and the values that they stand for."""
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    scale *= 1 + torch.rand_like(scale)
    spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
    levels = (weight / spread).to(torch.float8_e4m3fn)
    return levels, scale, levels.float() * spread


@pytest.mark.parametrize(
    ("method", "block", "part", "extra"),
    [
        ("fp8", (999, 999), "weight_scale", "input_scale"),
        slow("fp8", (999, 999), "weight_scale_inv", "activation_scale"),
        slow("fp8", (48, 48), "weight_scale_inv", None),
        slow("fbgemm_fp8", (1, 999), "weight_scale", "input_scale_ub"),
        slow("quark", (999, 999), "weight_scale", "input_scale"),
        slow("modelopt", (1, 999), "weight_scale", "input_scale"),
    ],
)
def test_fp8_under_each_spelling(method, block, part, extra, convert, tmp_path):
    def encode(weight):
        levels, scale, plain = fp8(weight, *block)
        return {"weight": levels, part: scale.squeeze() if scale.numel() == 1 else scale} | more, plain

    torch.manual_seed(0)
    more = {extra: torch.tensor(0.1)} if extra else {}
    config = dict(quant_method=method, weight_block_size=list(block) if block[0] == 48 else None)
    folder = quantized(tmp_path / "model", model := reported.tiny().eval(), lambda w: copy.deepcopy(encode(w)), config)
    result = convert(folder, verify=True)
    assert result.report.complete and mean_kl(result.path, model) <= 1e-4
    assert convert(folder, outtype="auto", verify=True).report.complete


def test_fused_fp8_experts_are_proven(convert, tmp_path):
    model = families.build(folder := tmp_path / "model", "qwen3_moe", norm_topk_prob=True)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name], tensors[f"{name}_scale_inv"], model.get_parameter(name).data = fp8(tensors[name], 32, 32)
    reported.write_weights(folder, tensors)
    edit_json(folder / "config.json", quantization_config=dict(quant_method="fp8", weight_block_size=[32, 32]))
    result = convert(folder, verify=True)
    assert result.report.complete and mean_kl(result.path, model) <= 1e-4
    edit_weights(
        folder / "model.safetensors", lambda ts: {n: t for n, t in ts.items() if "0.mlp.experts.down_proj_" not in n}
    )
    with pytest.raises(portkit.InputError, match=r"experts\.down_proj is an FP8 weight without its scale"):
        convert(folder)
