"""Times portkit, raw upstream and a plain copy in turn, and checks that the two converters write the same tensors.

It needs 30 GB of free disk.
"""

import argparse
import mmap
import os
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

from benchmarks import nemotron_4b
from benchmarks.measure import PORTKIT, Cost, measure, published
from portkit.conversion.hashing import SETTLED_NS
from portkit.gguf_file import read_header
from portkit.machine import cores
from portkit.upstream.sync import ensure
from portkit.upstream.tree import pin
from portkit.workspace import workspace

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


def compare(name: str, source: Path, outtypes: list[str], folder: Path) -> Results:
    weights, output, results = sorted(source.glob("*.safetensors")), folder / "out.gguf", {}
    ours, theirs = [*PORTKIT, "convert"], [sys.executable, Path(__file__).with_name("raw_upstream.py"), ensure(pin())]

    def timed(command: list[object]) -> Cost:
        """Every run starts with the source cached and nothing waiting to be written."""
        os.sync()
        subprocess.run(["cat", *weights], stdout=subprocess.DEVNULL, check=True)
        return measure(command)

    (copies := folder / "copy").mkdir()
    copy = timed(["sh", "-c", 'cp -L "$@" && sync', "sh", *weights, copies])
    shutil.rmtree(copies)
    for outtype in outtypes:
        costs, tensors = {}, {}
        for path in weights:
            path.chmod(path.stat().st_mode)  # so that portkit's remembered hash no longer counts
        time.sleep(SETTLED_NS / 1e9)
        for who, command in (("portkit", ours), ("again", ours), ("upstream", theirs)):
            costs[who] = timed([*command, source, "--outtype", outtype, "--outfile", output])
            tensors[who] = checksums(output) if who != "again" else {}
            output.unlink()
        if tensors["portkit"] != tensors["upstream"]:
            raise SystemExit(f"{name}, {outtype}: the tensors differ from upstream's")
        results[f"{name} to {outtype}"] = costs | {"copy": copy}
        base = costs["upstream"].seconds
        cells = [f"{name}, {sum(path.stat().st_size for path in weights) / 1e9:.1f} GB", outtype, f"{base:.0f} s"]
        cells += [
            f"{each.seconds:.0f} s ({base / each.seconds:.1f}x)" for each in (costs["portkit"], costs["again"], copy)
        ]
        cells += [f"{costs[who].peak_bytes / 1e9:.2f} GB" for who in ("upstream", "portkit")]
        print(f"| {' | '.join(cells)} |", flush=True)
    return results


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
    arguments = parser.parse_args()
    tokenizer, results = published(TOKENIZER), {}
    with workspace(arguments.folder) as folder:
        measure(
            [*PORTKIT, "convert", tokenizer, "--outtype", "q8_0", "--outfile", folder / "first.gguf"]
        )  # fills the caches
        print(f"{cores()} cores\n")
        print("| Checkpoint | Type | Upstream | portkit | Again | Copy and sync | Upstream's peak | portkit's peak |")
        print("|---" * 8 + "|")
        tenth = nemotron_4b.make(folder / "tenth", tokenizer, "M*-", 49152)
        results |= compare("A tenth of the 4B", tenth, ["q8_0", "bf16"], folder)
        results |= compare("The 4B's shape", nemotron_4b.make(folder / "4b", tokenizer), ["q8_0", "bf16"], folder)
        results |= compare("pythia-410m", published(REAL), ["q8_0"], folder)
    if arguments.chart:
        arguments.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
