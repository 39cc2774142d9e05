"""The output types, and who writes each."""

import re
from pathlib import Path

from portkit.errors import InputError
from portkit.events import Reporter
from portkit.upstream.sync import ensure
from portkit.upstream.tree import pin

CONVERTER_TYPES = ("auto", "f32", "f16", "bf16", "q8_0", "tq1_0", "tq2_0")
ADAPTER_TYPES = ("f32", "f16", "bf16", "q8_0", "auto")
LEVEL_TYPES = ("q4_0", "q4_1")  # they can hold a 4-bit source's own levels
NEED_IMATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")


def quantizer_types(tree: Path) -> list[str]:
    source = (tree / "tools/quantize/quantize.cpp").read_text(encoding="utf-8")
    names = (name.lower() for name in re.findall(r'\{ "(\w+)", *LLAMA_FTYPE_', source))
    return [name for name in names if name not in (*CONVERTER_TYPES, "copy")]


def check_type(outtype: str, imatrix: Path | None, reporter: Reporter) -> None:
    if outtype not in CONVERTER_TYPES and outtype not in (others := quantizer_types(ensure(pin(), reporter))):
        raise InputError(f"{outtype} is not an output type. --outtype takes: {', '.join([*CONVERTER_TYPES, *others])}.")
    if imatrix and outtype in CONVERTER_TYPES:
        raise InputError(f"--imatrix has no effect on {outtype}. Leave it out, or choose a type such as q4_k_m.")
    if imatrix and not imatrix.is_file():
        raise InputError(f"There is no file {imatrix}. Check the path given to --imatrix.")
    if not imatrix and outtype in NEED_IMATRIX:
        raise InputError(f"{outtype} needs an importance matrix. Make one with llama-imatrix, and give --imatrix FILE.")


def most_bits(outtype: str) -> float:
    """An upper estimate for the disk check: mixes keep some tensors wider than their name says."""
    return int(match[0]) + 2.5 if (match := re.search(r"\d", outtype)) and outtype != "mxfp4_moe" else 8.5
