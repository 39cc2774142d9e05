"""ggml's own quantizers, through the built runtime."""

import ctypes

import numpy as np

from tests.support import gguf_py, tool

NEED_IMPORTANCE = ("IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")


def quantized(values, name, importance=None):
    """The rows as bytes."""
    kind = gguf_py().GGMLQuantizationType[name]
    block, block_bytes = gguf_py().GGML_QUANT_SIZES[kind]
    (rows, columns), library = values.shape, next(tool("llama-quantize").parent.glob("libggml-base.*"))
    if importance is None and name in NEED_IMPORTANCE:
        importance = np.ones(columns, np.float32)
    out = np.empty((rows, columns // block * block_bytes), np.uint8)
    pointers = [ctypes.c_void_p(None if each is None else each.ctypes.data) for each in (values, out, importance)]
    sizes = map(ctypes.c_int64, (0, rows, columns))
    ctypes.CDLL(library).ggml_quantize_chunk(int(kind), *pointers[:2], *sizes, pointers[2])
    return out


def rounded(values, name, importance=None):
    return gguf_py().dequantize(quantized(values, name, importance), gguf_py().GGMLQuantizationType[name])
