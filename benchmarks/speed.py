"""Times portkit, raw upstream and a plain copy in turn, and checks that the two converters write the same tensors.

It needs 30 GB of free disk.
"""

import argparse
import hashlib
import mmap
import os
import shlex
import subprocess
import sys
import time
import zlib
from pathlib import Path
from statistics import median
from timeit import timeit

from benchmarks import nemotron_4b
from benchmarks.measure import PORTKIT, Cost, measure, published, tool
from portkit.conversion.outtypes import CONVERTER_TYPES
from portkit.gguf_file.header import read_header
from portkit.system.hashes import SETTLED_NS
from portkit.system.machine import cores
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

TOKENIZER, REAL = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-410m"
Results = dict[str, dict[str, Cost]]


def checksums(gguf: Path) -> dict[str, tuple[object, ...]]:
    with (
        gguf.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        memoryview(data) as view,
    ):
        return {
            t.name: (t.type, t.shape, zlib.crc32(view[t.offset : t.offset + t.nbytes]))
            for t in read_header(gguf).tensors
        }


def converters(folder: Path) -> tuple[list[object], list[object]]:
    raw = Path(__file__).with_name("raw_upstream.py")
    return [*PORTKIT, "convert", "--no-verify"], [sys.executable, "-P", raw, ensure_tree(pin()), folder / "bytecode"]


def warm(source: Path) -> None:
    """Every run starts with the source cached and nothing waiting to be written."""
    os.sync()
    files = source.glob("*.safetensors") if source.is_dir() else [source]
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)


def forget_hashes(source: Path) -> None:
    """Move the weights' change time, so that portkit's remembered hashes no longer count."""
    for path in source.glob("*.safetensors"):
        path.chmod(path.stat().st_mode)
    time.sleep(SETTLED_NS / 1e9)


def one_round(source: Path, outtype: str, folder: Path) -> tuple[dict[str, Cost], int]:
    """Each command's cost, and the output's size."""
    weights, output = sorted(source.glob("*.safetensors")), folder / "out.gguf"
    ours, theirs = converters(folder)

    def timed(command: list[object]) -> Cost:
        warm(source)
        return measure(command, folder)

    forget_hashes(source)
    costs, tensors = {}, {}
    for who, command in (("portkit", ours), ("again", ours), ("upstream", theirs)):
        if who == "upstream" and outtype not in CONVERTER_TYPES:
            first = [*command, source, "--outtype", "auto", "--outfile", lossless := folder / "lossless.gguf"]
            second = [tool("llama-quantize"), lossless, output, outtype, cores()]
            steps = " && ".join(shlex.join(map(str, step)) for step in (first, second))
            costs[who] = timed(["sh", "-c", steps])
            lossless.unlink()
        else:
            costs[who] = timed([*command, source, "--outtype", outtype, "--outfile", output])
        size = output.stat().st_size
        tensors[who] = checksums(output) if who != "again" else {}
        output.unlink()
    if tensors["portkit"] != tensors["upstream"]:
        raise SystemExit(f"{source.name}, {outtype}: the tensors differ from upstream's")
    with workspace(folder) as copies:
        return costs | {"copy": timed(["sh", "-c", 'cp -L "$@" && sync', "sh", *weights, copies])}, size


def compare(name: str, source: Path, outtype: str, folder: Path, count: int) -> Results:
    """Prints one row: the median time, the highest peak, and the range of the rounds' own ratios."""
    rounds, sizes = zip(*(one_round(source, outtype, folder) for _ in range(count)), strict=True)
    costs = {
        who: Cost(median(each[who].seconds for each in rounds), max(each[who].peak_bytes for each in rounds))
        for who in rounds[0]
    }
    gigabytes = sum(path.stat().st_size for path in source.glob("*.safetensors")) / 1e9
    cells = [f"{name}, {gigabytes:.1f} GB", outtype, f"{costs['upstream'].seconds:.0f} s"]
    for who in ("portkit", "again", "copy"):
        ratios = sorted(each["upstream"].seconds / each[who].seconds for each in rounds)
        spread = f" ({ratios[0]:.1f} to {ratios[-1]:.1f})" if who == "portkit" and count > 1 else ""
        cells.append(f"{costs[who].seconds:.0f} s, {median(ratios):.1f}x{spread}")
    both = ("upstream", "portkit")
    cells.append(" / ".join(f"{costs[who].peak_bytes / 1e9:.2f}" for who in both) + " GB")
    cells.append(" / ".join(f"{max(each[who].disk_bytes for each in rounds) / sizes[0]:.1f}" for who in both))
    print(f"| {' | '.join(cells)} |", flush=True)
    return {f"{name} to {outtype}": costs}


def hash_speed() -> str:
    """The output's hash is one serial chain, so it sets the least time that a conversion can take."""
    data = os.urandom(2**25)
    return f"{len(data) / median(timeit(lambda: hashlib.sha256(data), number=1) for _ in range(40)) / 1e6:.0f} MB/s"


def chart(results: Results) -> str:
    colours = {"upstream": "#bc4c00", "portkit": "#1a7f37", "again": "#6fdd8b", "copy": "#8c959f"}
    scale = 430 / max(cost.seconds for costs in results.values() for cost in costs.values())
    parts, y = [], 10
    for name, costs in results.items():
        parts.append(f'<text x="195" y="{y + 28}" text-anchor="end">{name}</text>')
        for who, colour in colours.items():
            width = costs[who].seconds * scale
            parts.append(f'<rect x="205" y="{y}" width="{width:.0f}" height="14" fill="{colour}"/>')
            parts.append(f'<text x="{210 + width:.0f}" y="{y + 11}">{who} {costs[who].seconds:.1f} s</text>')
            y += 16
        y += 14
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y}" font-family="sans-serif" font-size="12">'
    return "\n".join([frame, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="write the times to this SVG file")
    parser.add_argument("--folder", type=Path, help="where to put the checkpoints (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=1, help="how often to run each command (default: 1)")
    arguments = parser.parse_args()
    tokenizer, results = published(TOKENIZER), {}
    with workspace(arguments.folder) as folder:
        print(f"{cores()} cores. sha256 on one: {hash_speed()}.\n")
        print("| Checkpoint | Type | Upstream | portkit | Again | Copy and sync | Peak memory | Disk, in outputs |")
        print("|---" * 8 + "|")
        tenth = nemotron_4b.make(folder / "tenth", tokenizer, "M*-", 49152)
        whole = nemotron_4b.make(folder / "4b", tokenizer)
        for command in converters(folder):  # each compiles what it needs, once
            measure([*command, tenth, "--outtype", "q8_0", "--outfile", folder / "first.gguf"])
        measure([*PORTKIT, "convert", "--no-verify", tenth, "--outtype", "q4_k_m", "--outfile", folder / "first.gguf"])
        for name, source in (("A tenth of the 4B", tenth), ("The 4B's shape", whole), ("pythia-410m", published(REAL))):
            measure([*PORTKIT, "inspect", source, "--prove"])  # its miniature is run once, and remembered
            for outtype in ("q4_k_m", "q8_0", "bf16") if source in (tenth, whole) else ("q4_k_m", "q8_0"):
                results |= compare(name, source, outtype, folder, arguments.rounds)
    if arguments.chart:
        arguments.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
