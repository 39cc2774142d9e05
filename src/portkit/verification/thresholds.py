"""How far a correct file of each type may be from its source. docs/verify.md gives the measurements behind these."""

import re
from collections.abc import Iterable

from portkit.gguf_file.header import GgufTensor
from portkit.gguf_file.types import tensor_type

MAX_KL = {
    "f32": 1e-4,
    "expanded": 3e-4,
    "f16": 2e-3,
    "expanded 16-bit": 3e-3,
    "bf16": 2e-2,
    "8-bit": 0.25,
    "5- and 6-bit": 1.0,
    "4-bit": 1.5,
    "3-bit and less": 3.0,
}
# A float32 RoPE angle loses precision at far positions, and llama.cpp and transformers round it differently.
KL_AT_FAR_POSITIONS = 1e-4 / 4096**2  # multiplied by the position squared
# No model was trained on tokens so far apart, and at a few of them it may magnify llama.cpp's rounding many times over.
# A wrong RoPE shows at most positions, so a median within this share of the limit allows a mean of this many limits.
FAR_MEDIAN, FAR_MEAN = 0.25, 30
# A file that is further than this from its source is useless, however right its conversion. In a trained model, KL 3
# is a perplexity about twenty times the source's. Random weights predict no text either way, and have nothing to lose.
USELESS_KL, USELESS_PERPLEXITY, USELESS_VECTORS = 3.0, 2.0, 0.5
USELESS = "Quantizing has made this file useless. Choose a larger type, or to keep it anyway give --max-kl."
SCORE_PER_KL = 20  # a head's scores may differ by this times MAX_KL; the limit of 1 - cosine is MAX_KL itself
SCORE_SHARE = 5e-3  # a difference within this share of the largest score is llama.cpp's own rounding
EXPANDED = ("expanded", "expanded 16-bit")  # such files are run after expanding them to F32
LEAST_CHANGE = 1e-7  # the minimum KL that an adapter must cause; saved logits resolve about 1e-8
EXACT = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


def _grade(kind: str) -> str:
    if kind in EXACT:
        return EXACT[kind]
    bits = int(match[0]) if (match := re.search(r"\d", kind)) else 8
    return "8-bit" if bits >= 8 else "5- and 6-bit" if bits >= 5 else "4-bit" if bits == 4 else "3-bit and less"


def file_type(tensors: Iterable[GgufTensor], quantized_source: bool) -> str:
    """Return the key of MAX_KL for the lossiest type in the file."""
    kinds = {tensor.type for tensor in tensors if not tensor_type(tensor.type).is_integer and tensor.type != "F64"}
    copied = {kind for kind in kinds if tensor_type(kind).source_format}
    if kinds - copied - EXACT.keys() == {"MXFP4"}:  # beside other quantized types, llama-quantize may have made it
        copied.add("MXFP4")
    expands = quantized_source and bool(copied)
    grades = [_grade(kind) for kind in kinds if not (expands and kind in copied)]
    worst = max(grades, key=MAX_KL.__getitem__, default="f32")
    if expands and worst in EXACT.values():
        return "expanded" if worst == "f32" else "expanded 16-bit"
    return worst


def shows_only_gross_faults(grade: str) -> bool:
    return MAX_KL[grade] > MAX_KL["expanded 16-bit"]


def image_error(grade: str) -> float:
    """Return the relative error allowed for a projector. libmtmd always rounds pixels and activations to 16 bits."""
    return {"f32": 0.01, "f16": 0.01, "bf16": 0.05}.get(grade, 0.2)
