"""Asks llama.cpp's own quantizer, through probes/planner.cpp, which type each tensor gets."""

from pathlib import Path

from portkit.runtime.build import PLANNER
from portkit.runtime.quantize_settings import QuantizeSettings, quantize_failure
from portkit.system.processes import stream


def plan(programs: Path, lossless: list[bytes], recipe: QuantizeSettings, folder: Path) -> list[bytes]:
    """Return each shard's quantized header, given its lossless one. `folder` also gets each tensor's imatrix values."""
    (folder / "lossless").mkdir()
    for number, header in enumerate(lossless):
        (folder / "lossless" / str(number)).write_bytes(header + bytes(-len(header) % 32))
    command: list[str | Path] = [programs / PLANNER, *recipe.arguments(folder), "lossless", ".", recipe.mix.upper()]
    code, log = stream(command, lambda _: None, cwd=folder)
    if code:
        raise quantize_failure(log)
    return [(folder / str(number)).read_bytes() for number in range(len(lossless))]
