"""Asks llama.cpp's own quantizer, through probe/planner, which type each tensor gets."""

from pathlib import Path

from portkit.errors import ConversionError
from portkit.system.files import link
from portkit.system.processes import stream
from portkit.upstream.build import PLANNER
from portkit.upstream.runtime import load_failure

IMATRIX = "imatrix"  # its name goes into the metadata


def failure(log: str) -> ConversionError:
    cause = load_failure(log).removeprefix("failed to quantize: ")
    cure = (
        "Check that the imatrix is this model's"
        if "matrix" in cause
        else "Check the free disk space, or try another type"
    )
    return ConversionError(f"llama-quantize failed: {cause}. {cure}.", log)


def plan(programs: Path, lossless: list[bytes], outtype: str, imatrix: Path | None, folder: Path) -> list[bytes]:
    """From each lossless shard's header to the quantized one's. `folder` also gets each tensor's importances."""
    (folder / "lossless").mkdir()
    for number, header in enumerate(lossless):
        (folder / "lossless" / str(number)).write_bytes(header + bytes(-len(header) % 32))
    flags = ["--imatrix", link(folder / IMATRIX, imatrix).name] if imatrix else []
    code, log = stream([programs / PLANNER, *flags, "lossless", ".", outtype.upper()], lambda _: None, cwd=folder)
    if code:
        raise failure(log)
    return [(folder / str(number)).read_bytes() for number in range(len(lossless))]
