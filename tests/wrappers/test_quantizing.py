"""The streaming writer against the pinned llama-quantize, whole file for whole file."""

import os
import re
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf

import portkit
from portkit.conversion.outtypes import NEED_IMATRIX, quantizer_types
from portkit.runtime.binaries import Runtime
from portkit.system.machine import file_sha256
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.inputs import families, reported
from tests.support import (
    BEFORE_LORA_RENAME,
    edit_json,
    edit_weights,
    gguf_py,
    quantize,
    read_gguf,
    slow,
    tensor,
    tensor_bytes,
    tool,
    write_imatrix,
)

SIZES = dict(hidden_size=256, intermediate_size=288, head_dim=64, initializer_range=0.03)  # ffn_down falls back
TUNED = ["q2_k", "q3_k_m", "q4_k_s", "q4_k_m", "q5_k_m", "q6_k", "Q4_0", "iq4_xs"]
# Q1_0 has no fallback for the odd rows.
OTHERS = [name for name in quantizer_types(ensure_tree(pin())) if name not in (*map(str.lower, TUNED), "q1_0")]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A checkpoint, its lossless file and an importance matrix."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("wide")
    model = reported.save(folder / "model", reported.tiny(**SIZES, num_hidden_layers=8).bfloat16())
    lossless = portkit.convert(
        model, outtype="bf16", outfile=folder / "bf16.gguf", skip_checks=["miniature"], verify=False
    ).path
    return model, lossless, write_imatrix(folder / "imatrix", lossless)


@pytest.fixture
def both_ways(convert, monkeypatch):
    def run(target, **options):
        with monkeypatch.context() as changed:  # or llama-quantize would be compared with itself
            changed.setattr(Runtime, "quantize", None)
            ours = convert(target, **options)
        theirs = convert(target, **options, runtime=tool("llama-quantize").parent)
        assert ours.manifest.quantizer.commit == pin() and theirs.manifest.quantizer.sha256
        assert [file_sha256(path) for path in ours.files] == [file_sha256(path) for path in theirs.files]
        return ours

    return run


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("outtype", [*TUNED, *map(slow, OTHERS)])
def test_the_file_is_the_one_that_two_steps_by_hand_give(outtype, guided, wide, convert, tmp_path):
    model, lossless, imatrix = wide
    guided = guided or outtype in NEED_IMATRIX
    result = convert(model, outtype=outtype, imatrix=imatrix if guided else None)
    by_hand = quantize(lossless, tmp_path / "hand.gguf", outtype, *["--imatrix", imatrix] * guided)
    assert result.sha256 == file_sha256(result.path) == file_sha256(by_hand)
    assert len(list(result.path.parent.iterdir())) == 2


def test_experts_each_have_their_own_importances_in_a_split_file(both_ways, convert, tmp_path):
    folder = reported.save(
        tmp_path / "model", reported.tiny(tf.MixtralConfig, **SIZES, tie_word_embeddings=True).half()
    )
    imatrix = write_imatrix(tmp_path / "importances", convert(folder).path)
    flags = ["--split-max-tensors", "8", "--no-tensor-first-split"]
    assert len(both_ways(folder, outtype="q4_k_m", imatrix=imatrix, upstream_args=flags).files) == 4


@pytest.mark.parametrize(
    "options",
    [
        dict(without=["fast_write"]),
        slow(dict(upstream_args=["--no-lazy"])),
        slow(dict(upstream=BEFORE_LORA_RENAME)),
    ],
)
def test_however_upstream_is_run(options, wide, both_ways):
    both_ways(wide[0], outtype="q4_k_m", **options)


@pytest.mark.sweep
def test_a_flag_that_needs_llama_quantize_gives_the_writers_bytes(wide, convert):
    usual = convert(wide[0], outtype="q4_k_m")
    assert convert(wide[0], outtype="q4_k_m", upstream_args=["--use-temp-file"]).sha256 == usual.sha256


def test_a_quantized_type_with_only_the_vocabulary_has_no_tensors(wide, convert):
    file = read_gguf(convert(wide[0], outtype="q4_k_m", upstream_args=["--vocab-only"]).path)
    assert not file.tensors and "tokenizer.ggml.tokens" in file.fields


def test_nvfp4_weights_and_tensors_of_other_ranks(make_qwen, both_ways):
    both_ways(make_qwen(arch="moe")[0], outtype="q5_k_m")


def test_rows_that_straddle_the_writers_pieces(both_ways, tmp_path):
    model = reported.tiny(hidden_size=768, intermediate_size=1792, num_hidden_layers=1, head_dim=24, vocab_size=3001)
    both_ways(reported.save(tmp_path / "model", model), outtype="q4_k_m")


def test_a_nan_that_a_search_would_pass_over_is_refused(llama, convert):
    edit_weights(llama / "model.safetensors", lambda ts: ts["model.layers.1.mlp.up_proj.weight"][9, 9].fill_(torch.nan))
    with pytest.raises(portkit.InputError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        convert(llama, outtype="q4_0")


def test_another_models_matrix_is_refused(wide, good, convert):
    with pytest.raises(portkit.InputError, match="made for another model"):
        convert(good, outtype="q4_k_m", imatrix=wide[2])


@pytest.mark.parametrize("first", [False, slow(True)])
@pytest.mark.sweep
def test_no_file_is_larger_than_the_output(first, wide, convert, tmp_path):
    """With an empty cache, the runtime isn't built either."""
    usual = convert(wide[0], outtype="q4_k_m")
    command = [
        sys.executable,
        "-m",
        "portkit",
        "convert",
        wide[0],
        "--no-verify",
        "--outtype",
        "q4_k_m",
        "--skip-check",
        "miniature",
    ]
    environment = os.environ | ({"PORTKIT_CACHE": str(tmp_path / "cache")} if first else {})
    limit = None if first else lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (usual.size, usual.size))
    done = subprocess.run(command, cwd=tmp_path, env=environment, preexec_fn=limit, capture_output=True, text=True)
    assert not done.returncode and file_sha256(next(tmp_path.glob("*.gguf"))) == usual.sha256, done.stderr
    assert not first or ("Compiled in" in done.stderr and not any((tmp_path / "cache/runtime").iterdir()))


@pytest.mark.parametrize("outtype", ["q4_k_m", *map(slow, ("q2_k", "q3_k_m", "q4_0", "q4_1", "iq4_xs", "iq2_xs"))])
def test_importances_of_zero_erase_no_weights(outtype, convert, tmp_path):
    sizes = dict(hidden_size=256, moe_intermediate_size=256, head_dim=64, norm_topk_prob=True, num_experts=4)
    families.build(folder := tmp_path / "model", "qwen3_moe", **sizes, initializer_range=0.05)
    reader = read_gguf(imatrix := write_imatrix(tmp_path / "zeros.imatrix", lossless := convert(folder).path), "r+")
    tensor(reader, "blk.1.attn_v.weight.in_sum2")[:] = 0
    tensor(reader, "blk.1.ffn_down_exps.weight.in_sum2")[2] = 0
    tensor(reader, "blk.0.attn_q.weight.in_sum2")[..., 1:64] = 0
    reader.data.flush()
    written = read_gguf(convert(folder, outtype=outtype, imatrix=imatrix, verify=True).path)
    for each in (each for each in written.tensors if re.search("attn_[qv].w|_exps", each.name)):
        values, right = gguf_py().dequantize(each.data, each.tensor_type), tensor(read_gguf(lossless), each.name)
        errors, sizes = (
            np.square(x).reshape(-1, 32, x.shape[-1] // 16, 16).sum((1, 3)) for x in (values - right, right)
        )
        assert np.max(errors / sizes) < 0.6, each.name


@pytest.mark.sweep
def test_a_draft_layer_that_the_imatrix_lacks_gets_a_type_that_needs_none(convert, tmp_path):
    sizes = dict(hidden_size=256, intermediate_size=256, moe_intermediate_size=256, head_dim=64, n_routed_experts=4)
    families.build(folder := tmp_path / "model", "glm4_moe", **sizes, num_hidden_layers=3, initializer_range=0.05)
    draft = {"eh_proj": 0.05 * torch.randn(256, 512)} | {
        n: torch.ones(256) for n in ("enorm", "hnorm", "shared_head.norm")
    }
    edit_weights(
        folder / "model.safetensors", lambda ts: ts | {f"model.layers.2.{n}.weight": t for n, t in draft.items()}
    )
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    imatrix = write_imatrix(tmp_path / "main.imatrix", convert(folder, upstream_args=["--no-mtp"]).path)
    types = tensor_bytes(convert(folder, outtype="iq2_xs", imatrix=imatrix, verify=True).path)
    assert (types["blk.1.attn_q.weight"][0], types["blk.2.attn_q.weight"][0]) == ("IQ2_XS", "Q4_K")
