"""Whole conversions of stored inputs, whose right results are known without the runtime."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ROOT, tensor_bytes

pytestmark = pytest.mark.quick
RELEASED = ROOT / "tests/released"
MODEL, ADAPTER = RELEASED / "model", RELEASED / "adapter"
KNOWN = json.loads((RELEASED / "program.json").read_text())["values"]


def test_a_model_on_the_command_line(run, tmp_path):
    done = run(
        "convert", MODEL, "--no-verify", "--outtype", "f32", "--model-name", "Mine", "--outfile", tmp_path / "m.gguf"
    )
    assert done.code == 0 and KNOWN["plain"][1] in done.out, done.err


def test_an_adapter(convert_lora):
    assert convert_lora(ADAPTER, base=MODEL).sha256 == KNOWN["lora"][0]


def test_a_merge_adds_the_product_of_the_pair(convert):
    module, pairs = "model.layers.0.self_attn.v_proj", load_file(ADAPTER / "adapter_model.safetensors")
    a, b = (pairs[f"base_model.model.{module}.lora_{side}.weight"] for side in "AB")
    wanted = load_file(MODEL / "model.safetensors")[f"{module}.weight"].float() + b @ a  # its alpha equals its rank
    merged = tensor_bytes(convert(MODEL, merge_lora=ADAPTER).path)["blk.0.attn_v.weight"][2]
    torch.testing.assert_close(torch.frombuffer(bytearray(merged), dtype=torch.float32), wanted.flatten())


def test_q8_0_is_what_upstreams_own_writer_gives(convert):
    fast, slow = convert(MODEL, outtype="q8_0"), convert(MODEL, outtype="q8_0", without=["fast_write"])
    assert fast.sha256 == slow.sha256 and set(fast.patches) - set(slow.patches) == {"fast_write"}
