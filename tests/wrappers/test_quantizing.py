"""The streaming writer against the pinned llama-quantize, whole file for whole file."""

import os
import resource
import subprocess
import sys

import pytest
import torch
import transformers as tf

import portkit
from portkit.conversion.outtypes import NEED_IMATRIX, quantizer_types
from portkit.runtime.binaries import Runtime
from portkit.system.machine import file_sha256
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.inputs import reported
from tests.support import BEFORE_LORA_RENAME, edit_weights, quantize, read_gguf, slow, tool, write_imatrix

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
