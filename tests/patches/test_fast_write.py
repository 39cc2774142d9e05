import itertools
import random
from unittest import mock

import pytest
import torch

from portkit.patches import fast_write
from portkit.system.worker import Worker
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.inputs import reported
from tests.support import ROOT, gguf_py, raw_upstream, tensor_bytes


def test_the_tensors_are_raw_upstreams(case, convert, tmp_path):
    folder = case("spm_ok") / "model"
    assert raw_upstream(folder, tmp_path / "raw.gguf", "q8_0").returncode == 0
    assert tensor_bytes(convert(folder, outtype="q8_0").path) == tensor_bytes(tmp_path / "raw.gguf")


@pytest.mark.parametrize("outtype", ["q8_0", "bf16", "f16"])
@pytest.mark.parametrize("kind", ["permuted", "odd rows", "stacked", "split", "joined"])
@pytest.mark.sweep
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
    monkeypatch.setenv("PORTKIT_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as changed:
        changed.setenv("CC", "no-such-compiler")
        without_kernel = convert(good, outtype="q8_0")
    assert not list(tmp_path.glob("cache/kernels/*.so"))
    assert convert(good, outtype="q8_0").sha256 == without_kernel.sha256
    assert list(tmp_path.glob("cache/kernels/*.so")), "only a tensor that is streamed asks for the kernel"


def test_random_chains_of_operations_stream_as_upstream_evaluates_them(tmp_path):
    reported.save_file({"t": torch.randn(4, 6, 64).bfloat16()}, tmp_path / "t.safetensors")
    script = (ROOT / "tests/patches/chains.py").read_text()  # it needs upstream's lazy tensors, so it runs in a worker
    Worker(ensure_tree(pin())).run(exec, script, {"FOLDER": tmp_path})
    assert (tmp_path / "mismatches").read_text() == "[] of 300"


@pytest.mark.quick
def test_a_vocabulary_is_packed_as_upstream_packs_it():
    chance, kind = random.Random(0), gguf_py().GGUFValueType
    draws = {
        "texts": lambda: "".join(chance.choices("a é\0▁😀", k=chance.randint(0, 9))),
        "texts and bytes": lambda: chance.choice([chance.randbytes(3), "é"]),
        "floats": lambda: chance.choice([chance.gauss(0, 1e3), -0.0, 1e-45, float("-inf")]),
        "integers": lambda: chance.choice([chance.randint(-(2**31), 2**31 - 1), gguf_py().TokenType.BYTE]),
        "switches": lambda: chance.random() < 0.5,
        "lists": lambda: [chance.randint(0, 9)],
    }
    cases = [([draw() for _ in range(150)], None) for draw in draws.values()]
    cases += [([0] * 149 + [last], each) for last, each in [(2**31, kind.UINT32), (7, kind.UINT8), (7, kind.FLOAT32)]]
    at_once = [items for items, _ in cases[:4]]
    for (items, sub_type), order in itertools.product(cases, gguf_py().GGUFEndian):
        writer = gguf_py().GGUFWriter(None, "test", endianess=order)
        arguments, options = (items, kind.ARRAY), {"add_vtype": True, "sub_type": sub_type}
        with mock.patch.object(fast_write, "stand_aside") as stood_aside:
            packed = fast_write.pack_at_once(writer._pack_val, writer, *arguments, **options)
        assert packed == writer._pack_val(*arguments, **options), (items, sub_type, order)
        if order.name == "LITTLE":  # standing aside compares upstream with itself
            assert stood_aside.called != (items in at_once)
