"""The output types that only llama-quantize writes."""

import re
from pathlib import Path

from portkit.errors import ConversionError, InputError
from portkit.system.files import link
from portkit.system.workspace import workspace
from portkit.upstream.runtime import Runtime, load_failure
from portkit.wrappers.job import PART

CONVERTER_TYPES = ("auto", "f32", "f16", "bf16", "q8_0", "tq1_0", "tq2_0")
NEED_IMATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")


def quantizer_types(tree: Path) -> list[str]:
    source = (tree / "tools/quantize/quantize.cpp").read_text(encoding="utf-8")
    names = (name.lower() for name in re.findall(r'\{ "(\w+)", *LLAMA_FTYPE_', source))
    return [name for name in names if name not in (*CONVERTER_TYPES, "copy")]


def check_type(outtype: str, imatrix: Path | None, tree: Path) -> None:
    if outtype not in CONVERTER_TYPES and outtype not in quantizer_types(tree):
        known = ", ".join([*CONVERTER_TYPES, *quantizer_types(tree)])
        raise InputError(f"{outtype} is not an output type. --outtype takes: {known}.")
    if imatrix and outtype in CONVERTER_TYPES:
        raise InputError(f"--imatrix has no effect on {outtype}. Leave it out, or choose a type such as q4_k_m.")
    if imatrix and not imatrix.is_file():
        raise InputError(f"There is no file {imatrix}. Check the path given to --imatrix.")
    if not imatrix and outtype in NEED_IMATRIX:
        raise InputError(f"{outtype} needs an importance matrix. Make one with llama-imatrix, and give --imatrix FILE.")


def most_bits(outtype: str) -> float:
    """An upper estimate for the disk check: mixes keep some tensors wider than their name says."""
    return int(match[0]) + 2.5 if (match := re.search(r"\d", outtype)) and outtype != "mxfp4_moe" else 8.5


def link_finished(parts: list[Path], folder: Path) -> Path:
    """Give unfinished files their proper names in `folder`, by which llama.cpp finds shards. Returns the first."""
    for part in parts:
        link(folder / part.name.removesuffix(PART), part)
    return folder / parts[0].name.removesuffix(PART)


def quantize(runtime: Runtime, parts: list[Path], output: Path, outtype: str, imatrix: Path | None) -> list[Path]:
    """Quantize the shards in `parts`, remove them, and return the new ones."""

    def show(line: str) -> None:
        runtime.reporter.log(line)
        if match := re.search(r"\[ *(\d+)/ *(\d+)\]", line):
            runtime.reporter.progress(f"Quantizing to {outtype.upper()}", int(match[1]), int(match[2]), "tensors")

    flags = ["--allow-requantize"]
    stem = output.name.removesuffix(".gguf")
    names = [f"{stem}-{i + 1:05}-of-{len(parts):05}.gguf" for i in range(len(parts))] if parts[1:] else [output.name]
    results = [output.with_name(name + PART) for name in names]
    with workspace() as links:
        (links / "in").mkdir()
        for i, result in enumerate(results):  # llama-quantize names shards itself, and writes through these links
            link(links / (f"out-{i + 1:05}-of-{len(parts):05}.gguf" if parts[1:] else "out.gguf"), result)
        if imatrix:  # its name goes into the metadata
            link(links / "imatrix", imatrix)
            flags += ["--imatrix", "imatrix"]
        flags += ["--keep-split"] if parts[1:] else []
        first = link_finished(parts, links / "in")
        code, log = runtime.run("llama-quantize", *flags, first, "out.gguf", outtype.upper(), show=show, cwd=links)
    if code:
        cure = "Check that the imatrix is this model's" if imatrix else "Check the free disk space, or try another type"
        raise ConversionError(f"llama-quantize failed: {load_failure(log)}. {cure}.", log)
    for part in parts:
        part.unlink()
    return results
