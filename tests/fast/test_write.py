import pytest
import torch

from portkit import worker
from portkit.upstream.sync import ensure
from portkit.upstream.tree import pin
from tests.inputs import reported
from tests.support import ROOT, raw_upstream, tensor_bytes


def test_the_tensors_are_raw_upstreams(case, convert, tmp_path):
    folder = case("spm_ok") / "model"
    assert raw_upstream(folder, tmp_path / "raw.gguf", "q8_0").returncode == 0
    assert tensor_bytes(convert(folder, outtype="q8_0").path) == tensor_bytes(tmp_path / "raw.gguf")


@pytest.mark.parametrize("outtype", ["q8_0", "bf16", "f16"])
@pytest.mark.parametrize("kind", ["permuted", "odd rows", "stacked", "split", "joined"])
def test_transformed_tensors_are_never_copied_as_they_lie(
    kind, outtype, good, case, make_nemotron, make_qwen, convert, tmp_path
):
    folder = {
        "permuted": lambda: good,
        "odd rows": lambda: reported.save(tmp_path / "odd", reported.tiny(intermediate_size=50).half()),
        "stacked": lambda: make_nemotron("moe"),
        "split": lambda: case("neox_resaved") / "model",
        "joined": lambda: make_qwen(quant="none", arch="moe")[0],
    }[kind]()
    fast, slow = convert(folder, outtype=outtype), convert(folder, outtype=outtype, without=["fast_write"])
    assert "fast_write" in fast.patches and "fast_write" not in slow.patches
    assert fast.sha256 == slow.sha256


@pytest.mark.parametrize("flags", [["--bigendian"], ["--no-lazy"], ["--use-temp-file"], ["--fuse-qkv"]])
def test_upstreams_other_ways_of_writing(flags, good, convert):
    options = {"outtype": "f16", "upstream_args": flags}
    assert convert(good, **options).sha256 == convert(good, without=["fast_write"], **options).sha256


def test_without_a_compiler_the_bytes_are_the_same(good, convert, monkeypatch, tmp_path):
    with_kernel = convert(good, outtype="q8_0")
    monkeypatch.setenv("PORTKIT_NO_KERNEL", "1")
    assert convert(good, outtype="q8_0").sha256 == with_kernel.sha256


def test_random_chains_of_operations_stream_as_upstream_evaluates_them(tmp_path):
    reported.save_file({"t": torch.randn(4, 6, 64).bfloat16()}, tmp_path / "t.safetensors")
    script = (ROOT / "tests/fast/chains.py").read_text()  # it needs upstream's lazy tensors, so it runs in a worker
    worker.run("builtins:exec", script, {"FOLDER": tmp_path}, tree=ensure(pin()))
    assert (tmp_path / "mismatches").read_text() == "[] of 300"
