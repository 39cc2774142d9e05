"""Each kernel against ggml's own quantizer, at each vector width."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from portkit.quantization import levels, quantizers
from tests import ggml
from tests.support import gguf_py, slow, tool

TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
NATIVE = {"AVX512": ["AVX512", "AVX2"], "AVX2": ["AVX2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
# The last two are the code that a processor without x86's instructions gets.
WIDTHS = [*(quantizers.VECTOR_FLAGS[name] for name in NATIVE), (), ("-DLANES=4",), slow(("-DLANES=16", "-Wno-psabi"))]
EXPONENTS = [-44, -40, -38, -30, -20, -15, -14, -10, -8, -7, -5, -3, -2, -2, 0, 0, 2, 4, 5]
SPOILERS = [
    lambda x: 0 * x,  # of either sign
    lambda x: np.repeat(x[:, :1], x.shape[1], 1),
    lambda x: x * np.where(np.arange(x.shape[1]) == 3, 1e4, 1),
    lambda x: x * (np.arange(x.shape[1]) == 5),
    lambda x: x * 1e-6 + np.sign(x[:, :1]),
    lambda x: x * 1e-3 - 1,
    np.abs,
    lambda x: -np.abs(x),
    np.round,
    np.sign,
]


def hard_rows(chance, rows, columns):
    """Zeros, outliers, equal values, ties, denormals and the largest half, in runs of a sub-block or a block."""
    run = chance.choice([size for size in (16, 32, 256) if columns % size == 0])
    values = chance.standard_normal((rows * columns // run, run))
    kinds = chance.integers(0, len(SPOILERS) + 3, len(values))
    for kind, spoil in enumerate(SPOILERS):
        values[kinds == kind] = spoil(values[kinds == kind])
    values = values.reshape(-1, 256 if columns % 256 == 0 and chance.integers(4) else run)
    return (values * 10.0 ** chance.choice(EXPONENTS, (len(values), 1))).clip(-65504, 65504).reshape(rows, columns)


@pytest.mark.parametrize("flags", WIDTHS, ids=" ".join)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), source=st.sampled_from(list(quantizers.FLOATS)))
def test_each_kernel_gives_ggmls_bytes(flags, seed, source):
    chance = np.random.default_rng(seed)
    for name in TYPES:
        block = gguf_py().GGML_QUANT_SIZES[gguf_py().GGMLQuantizationType[name]][0]
        rows, columns = chance.integers(1, 40), block * int(chance.integers(1, 6))
        stored = torch.from_numpy(hard_rows(chance, rows, columns)).to(quantizers.FLOATS[source])
        weights = chance.lognormal(0, 3, columns).astype("f4") * (
            chance.random(columns) > chance.choice([0, 0.3, 0.98])
        )
        for importance in (None, weights):
            ours = quantizers.kernel(source, name, flags)(stored.view(torch.uint8).numpy(), importance)
            assert np.array_equal(ours, ggml.quantized(stored.float().numpy(), name, importance)), name


def test_a_kernel_is_used_only_if_it_agrees(monkeypatch):
    library = next(tool("llama-quantize").parent.glob("libggml-base.*"))
    choose, right = quantizers.quantizer.__wrapped__, quantizers.kernel("F32", "Q4_K")
    values = np.random.default_rng(0).standard_normal((3, 256)).astype("f4")
    assert not any(hasattr(choose(library, source, name), "func") for name in TYPES for source in quantizers.FLOATS)
    monkeypatch.setattr(quantizers, "kernel", lambda *_: lambda rows, _: right(rows, None))
    chosen, importance = choose(library, "F32", "Q4_K"), np.arange(256, dtype="f4")
    assert np.array_equal(chosen(values.view("u1"), importance), ggml.quantized(values, "Q4_K", importance))


@given(seed=st.integers(0, 2**32), name=st.sampled_from(["Q4_0", "Q4_1"]))
@settings(max_examples=20)
def test_values_on_a_grid_are_kept_exactly_and_others_are_left_to_ggml(seed, name):
    chance, count = np.random.default_rng(seed), 300
    steps = (chance.lognormal(-5, 1, (count, 1)) * chance.choice([-1, 1], (count, 1))).astype("f2").astype("f4")
    bases = -8 * steps if name == "Q4_0" else (steps * chance.uniform(-12, -3, (count, 1))).astype("f2")
    ends = np.sort(chance.integers(0, 16, (2, count, 1)), 0)
    used = chance.integers(ends[0].clip(max=10), ends[1].clip(min=ends[0].clip(max=10) + 5) + 1, (count, 32))
    values = np.vstack([used * steps + bases, chance.standard_normal((9, 32))]).astype("f4")
    blocks = (theirs := ggml.quantized(values, name)).copy()
    levels.preserve_source_levels(values, blocks, name)
    assert np.array_equal(gguf_py().dequantize(blocks, gguf_py().GGMLQuantizationType[name])[:count], values[:count])
    assert np.array_equal(blocks[count:], theirs[count:])
