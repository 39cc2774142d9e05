"""Encodes a piece of a torch tensor as the bytes of a GGUF tensor type."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from portkit.quantization.compiler import load_kernels

NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
BLOCK, BLOCK_BYTES = 32, 34
PORTABLE_PIECE = 2**16


def q8_0(piece: Any, library: ctypes.CDLL) -> Any:
    blocks = piece.numel() // BLOCK
    out = np.empty(blocks * BLOCK_BYTES, np.uint8)
    kernel = getattr(library, f"q8_0_from_{NAMES[piece.dtype].lower()}")
    kernel(ctypes.c_void_p(piece.data_ptr()), ctypes.c_void_p(out.ctypes.data), ctypes.c_size_t(blocks))
    return out


def encoder(qtype: Any, quantize: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """Return a function that encodes a flat torch tensor. `quantize` is upstream's own, the portable fallback."""

    def portable(piece: Any) -> Any:
        parts = [quantize(part.float().numpy(), qtype).view(np.uint8) for part in piece.split(PORTABLE_PIECE)]
        return np.concatenate(parts)

    library = load_kernels("q8_0") if qtype.name == "Q8_0" else None
    if library and not _matches_fallback(library, portable):
        library = None

    def encode(piece: Any) -> Any:
        if qtype.name in ("F32", "F16") or NAMES[piece.dtype] == qtype.name:
            target = next(dtype for dtype, name in NAMES.items() if name == qtype.name)
            return piece.to(target).view(torch.uint8).numpy()
        return q8_0(piece, library) if library else portable(piece)

    return encode


def _matches_fallback(library: ctypes.CDLL, portable: Callable[[Any], Any]) -> bool:
    """Return whether the kernel gives the fallback's bytes on a sample. An untested compiler may round differently."""
    sample = torch.cat([torch.arange(-127, 129) / 2, torch.sin(torch.arange(1024.0)) * torch.logspace(-9, 4, 1024)])
    return all(np.array_equal(q8_0(sample.to(dtype), library), portable(sample.to(dtype))) for dtype in NAMES)
