"""Converts rows between ggml types, with portkit's kernels where they give ggml's bytes, and otherwise with ggml."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from portkit.gguf_file.types import tensor_type
from portkit.quantization.compiler import VECTOR_FLAGS, load_kernels
from portkit.system import toolchain

# Takes the rows' bytes and each column's imatrix value (or None), and returns the converted rows' bytes.
Quantizer = Callable[[Any, Any], Any]
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SIZE, NUMBER = ctypes.c_size_t, ctypes.c_int64


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("sizes", NUMBER * 3),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, NUMBER)),
    )


def address(array: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def widest_vectors() -> tuple[str, ...]:
    """Return the compiler's flags for the widest vectors that this processor has."""
    return VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ()) * toolchain.ALIGNS_WIDE_VECTORS


def _columns(rows: Any, kind: str) -> int:
    return int(rows.shape[1] // tensor_type(kind).block_bytes * tensor_type(kind).block)


def _allocate_output(rows: Any, source: str, target: str) -> Any:
    new = tensor_type(target)
    return np.empty((len(rows), _columns(rows, source) // new.block * new.block_bytes), np.uint8)


@cache
def _ggml(library: Path) -> ctypes.CDLL:
    ggml = toolchain.load(library)
    ggml.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
    return ggml


def to_float32(library: Path, source: str, rows: Any) -> Any:
    """Decode rows of the type `source` into a float32 matrix."""
    if source == "F32":
        return rows.view(np.float32)
    values, traits = _allocate_output(rows, source, "F32").view(np.float32), _ggml(library).ggml_get_type_traits
    traits(tensor_type(source).number).contents.to_float(address(rows), address(values), values.size)
    return values


def by_ggml(library: Path, source: str, target: str, rows: Any, importance: Any) -> Any:
    values, out = to_float32(library, source, rows), _allocate_output(rows, source, target)
    kind, sizes = tensor_type(target).number, map(NUMBER, (0, *values.shape))
    _ggml(library).ggml_quantize_chunk(kind, address(values), address(out), *sizes, address(importance))
    return out


def kernel(source: str, target: str, flags: tuple[str, ...] | None = None) -> Quantizer | None:
    """Return portkit's kernel, if any, without testing it. `flags` set the SIMD width, by default the processor's."""
    if source not in FLOATS:
        return None
    if target == "Q8_0":
        function = getattr(load_kernels("q8_0"), f"q8_0_from_{source.lower()}", None)
    else:
        library = load_kernels("blocks", *(widest_vectors() if flags is None else flags))
        function = getattr(library, f"to_{target.lower()}", None)

    def run(rows: Any, importance: Any) -> Any:
        assert function
        out, columns = _allocate_output(rows, source, target), _columns(rows, source)
        if target == "Q8_0":
            function(address(rows), address(out), SIZE(len(rows) * columns // 32))
        else:
            kind = tensor_type(source).number
            function(address(rows), kind, address(out), SIZE(len(rows)), SIZE(columns), address(importance))
        return out

    return run if function else None


@cache
def quantizer(library: Path, source: str, target: str) -> Quantizer:
    """Return portkit's kernel if it matches ggml on a sample, and otherwise ggml's own quantizer.

    An untested compiler might round differently. `library` is libggml-base.
    """
    ggml = partial(by_ggml, library, source, target)
    if not (fast := kernel(source, target)):
        return ggml
    rng = np.random.default_rng(0)
    values = rng.standard_t(3, (24, 512)) * np.logspace(-9, 2, 24)[:, None]
    values[1], values[-2, :300], values[-3] = 0, 1, abs(values[-3])
    rows = torch.from_numpy(values).to(FLOATS[source]).view(torch.uint8).numpy()
    importances = (None, rng.lognormal(0, 2, 512).astype(np.float32))
    return fast if all(np.array_equal(fast(rows, each), ggml(rows, each)) for each in importances) else ggml
