"""Each type's error, against ggml's own quantizers."""

import numpy as np
import pytest

from portkit.gguf_file.scan import is_finite
from portkit.gguf_file.types import known_types, tensor_type
from portkit.quantization.compiler import load_kernels
from portkit.quantization.row_errors import RowErrors
from tests import ggml
from tests.support import gguf_py

NAMES = [kind.name for kind in known_types() if kind.errors and kind.name not in ("F64", "F32")]
# ggml takes many seconds to make these types' tables.
TYPES = [pytest.param(name, marks=[pytest.mark.sweep] * name.startswith(("IQ1", "IQ2"))) for name in NAMES]


def weights(seed):
    """Normal rows of many sizes, heavy tails, a column that dwarfs the others, and rows of zeros."""
    chance = np.random.default_rng(seed)
    plain = chance.normal(size=(24, 256)) * np.geomspace(1e-7, 1, 24)[:, None]
    spiked = chance.normal(size=(8, 256)) * 0.02 + np.eye(256)[7]
    return np.concatenate([plain, chance.standard_t(3, (14, 256)) * 0.02, spiked, np.zeros((2, 256))]).astype("f4")


def fault(found, wanted, name, guided=False):
    rows = RowErrors(name, guided)
    rows.add(found, wanted)
    return rows.fault


@pytest.mark.parametrize("name", TYPES)
def test_a_right_tensor_passes_with_any_importance(name):
    for seed, spread in enumerate([None, 1, 3]):
        values = weights(seed)
        importance = spread and np.random.default_rng(seed).lognormal(0, spread, 256).astype("f4")
        assert fault(ggml.rounded(values, name, importance), values, name, bool(spread)) is None


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("guided", [False, True])
def test_two_swapped_rows_are_named(name, guided):
    values = np.random.default_rng(0).normal(size=(8, 512)).astype("f4") * 0.1
    found = ggml.rounded(values, name)
    found[[2, 5]] = found[[5, 2]]
    assert fault(found, values, name, guided) == "rows 2, 5 of 8"


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q2_K"])
def test_two_heads_among_many_columns_are_found(name):
    values = np.random.default_rng(0).normal(size=(32, 4096)).astype("f4") * 0.03
    order = np.arange(4096).reshape(-1, 64)
    order[[3, 40]] = order[[40, 3]]
    assert fault(ggml.rounded(values[:, order.ravel()].copy(), name), values, name)


def test_a_float_tensor_may_carry_the_rounding_of_a_16_bit_file_and_no_more():
    values = weights(0)
    for through in ("F16", "BF16"):
        assert fault(ggml.rounded(values, through), values, "F32") is None
    assert fault(values * np.float32(1.001), values, "F32")


@pytest.mark.parametrize("name", [each for each in TYPES if tensor_type(each.values[0]).floats])
def test_the_scan_finds_exactly_the_blocks_that_decode_to_nan(name):
    kind, right = gguf_py().GGMLQuantizationType[name], ggml.quantized(weights(0)[20:21], name)
    assert is_finite(right.tobytes(), name)
    spoilt = np.full_like(right, 0xFF)
    with np.errstate(all="ignore"):
        assert not is_finite(spoilt.tobytes(), name)
        for at in range(0, min(right.size, 220), 2) if name not in ("IQ1_M", "NVFP4") else ():
            (spoilt := right.copy())[0, at : at + 2] = 0xFF
            assert is_finite(spoilt.tobytes(), name) == np.isfinite(gguf_py().dequantize(spoilt, kind)).all(), at


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("factor", [0, 0.5, 3])
def test_a_wrong_scale_is_found_whatever_the_importance(name, factor):
    values = np.random.default_rng(0).normal(size=(16, 256)).astype("f4") * 0.3
    assert fault(ggml.rounded(values, name) * np.float32(factor), values, name, True) or (
        factor == 0.5 and tensor_type(name).shrinks
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_kernel_and_numpy_and_any_cut_into_pieces_give_the_same_result(seed, monkeypatch):
    chance, values = np.random.default_rng(seed), weights(seed)
    found = ggml.rounded(values, name := ("Q8_0", "Q4_K", "Q6_K", "BF16")[seed % 4])
    found[chance.integers(20, 40, seed % 3), chance.integers(256)] = (np.nan, 9, np.inf)[seed % 3 - 1]
    whole, in_pieces = RowErrors(name, False), RowErrors(name, False)
    assert load_kernels("compare")
    for rows in np.array_split(np.arange(len(values)), 1 + seed):
        (piece := RowErrors(name, False)).add(found[rows], values[rows])
        in_pieces.extend(piece)
    monkeypatch.setenv("PORTKIT_NO_KERNEL", "1")
    whole.add(found, values)
    assert (in_pieces.fault, in_pieces.worst) == (whole.fault, pytest.approx(whole.worst, rel=1e-4))
    assert bool(whole.fault) == bool(seed % 3)


def test_a_slightly_wrong_scale_and_a_few_lost_blocks_are_found():
    values = np.random.default_rng(0).normal(size=(16, 4096)).astype("f4") * 0.03
    assert "0.85 times" in fault(ggml.rounded(values, "Q4_K") * np.float32(0.855), values, "Q4_K", True)
    found = ggml.rounded(values, "Q4_0")
    found[3, 64:128] = 0
    assert fault(found, values, "Q4_0") == "row 3 of 16"
