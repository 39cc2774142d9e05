from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from portkit.gguf_file.scan import is_finite
from portkit.quantization import encoders
from portkit.quantization.compiler import load_kernels
from tests.support import gguf_py

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = list(encoders.NAMES)


def upstream(values, kind):
    return gguf_py().quants.quantize(values.float().numpy(), gguf_py().GGMLQuantizationType[kind]).tobytes()


@st.composite
def blocks(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    count, scale = 32 * draw(st.integers(1, 70)), 2.0 ** draw(st.integers(-149, 8) | st.integers(-26, 8))
    if draw(st.booleans()):  # every value a tie, or an integer
        values = torch.randint(-254, 255, (count,), generator=generator) / 2
        values[::32] = 127
    else:
        values = torch.randn(count, generator=generator)
    zeros = torch.rand(count, generator=generator) < draw(st.sampled_from([0, 0.5, 1]))
    return (values * ~zeros * scale).to(draw(st.sampled_from(DTYPES)))


@settings(max_examples=400)
@given(blocks())
def test_the_compiled_kernel_gives_upstreams_bytes(values):
    assert encoders.q8_0(values, load_kernels("q8_0")).tobytes() == upstream(values, "Q8_0")


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_finite_16_bit_value_as_a_blocks_largest(dtype):
    largest = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    values = (largest[largest.isfinite()].float()[:, None] * torch.linspace(-0.97, 1, 32)).to(dtype).flatten()
    assert encoders.q8_0(values, load_kernels("q8_0")).tobytes() == upstream(values, "Q8_0")


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
@settings(max_examples=40)
@given(blocks())
def test_every_encoder_gives_upstreams_bytes(kind, compiler, monkeypatch, values):
    if not compiler:
        monkeypatch.setenv("PORTKIT_NO_KERNEL", "1")
    fallback = mock.Mock(wraps=gguf_py().quants.quantize)
    encode = encoders.encoder(gguf_py().GGMLQuantizationType[kind], fallback)
    fallback.reset_mock()
    assert encode(values).tobytes() == upstream(values, kind)
    if kind == "Q8_0":  # the fallback is upstream's own, so it can only agree
        assert fallback.called != compiler


@pytest.mark.quick
@given(st.sampled_from(DTYPES), st.sampled_from([np.nan, np.inf, -np.inf]), st.integers(0, 95))
def test_a_value_that_is_not_finite_shows_in_the_output(dtype, value, at):
    values = torch.ones(96, dtype=dtype)
    assert is_finite(encoders.q8_0(values, load_kernels("q8_0")).tobytes(), "Q8_0")
    values[at] = value
    assert not is_finite(encoders.q8_0(values, load_kernels("q8_0")).tobytes(), "Q8_0")
    assert not any(is_finite(upstream(values, kind), kind) for kind in ("F32", "F16", "BF16"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16), ("F8_E4M3", torch.float8_e4m3fn)]
)
def test_every_bit_pattern_is_finite_just_when_torch_says_so(kind, dtype):
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    finite = torch.frombuffer(patterns, dtype=dtype).float().isfinite().numpy()
    assert is_finite(patterns[finite].tobytes(), kind)
    assert not any(is_finite(pattern.tobytes(), kind) for pattern in patterns[~finite])
