"""Quantized checkpoints that are made from known weights, so that the right values come from no decoder."""

import pytest
import torch

import portkit
from tests.inputs import reported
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
        scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        scale *= 1 + torch.rand_like(scale)
        spread = torch.kron(scale, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        levels = (weight / spread).to(torch.float8_e4m3fn)
        return dict(weight=levels, weight_scale=scale), levels.float() * spread

    torch.manual_seed(0)
    weights = dict(num_bits=8, type="float", strategy="block", block_structure=[128, 128], symmetric=True)
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    config = dict(quant_method="compressed-tensors", format="float-quantized", config_groups=groups)
    model = reported.tiny(hidden_size=192, intermediate_size=256, head_dim=48, initializer_range=0.08).eval()
    folder = quantized(tmp_path / "model", model, encode, config)
    assert mean_kl(convert(folder, verify=True).path, model) <= 1e-4
    (adapted := reported.trained_lora(model)).save_pretrained(tmp_path / "adapter")
    assert mean_kl(convert(folder, merge_lora=tmp_path / "adapter").path, adapted.eval()) <= 1e-4
