"""Holds `--fit` against llama.cpp's mixes of the same size and calibration, by llama-perplexity on another text."""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure, published, tool

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-410m", "openai-community/gpt2")
COLOURS = {"llama.cpp's mixes": "#bc4c00", "--fit": "#1a7f37"}
CONVERT = """
import sys
from contextlib import ExitStack
from portkit.conversion.context import new_context
from portkit.conversion.destination import plan_output
from portkit.conversion.target import resolve_target
from portkit.fitting.calibration_text import DEFAULT_TEXT
from portkit.options import Options
from portkit.pipeline import stages
source, outfile, *types = sys.argv[1:]
options = Options(outtype=types[0], outfile=outfile, calibration=DEFAULT_TEXT, verify=False)
with ExitStack() as stack:
    context, _ = stages.prepare(new_context(resolve_target(source, options), options), stack)
    stages.produce(context, [plan_output(context.with_options(outtype=each), str) for each in types])
"""
Curves = dict[str, list[tuple[str, int, float]]]  # by who chose the types: each file's label, size and mean KL


def perplexity(gguf: Path, base: Path, *flags: object) -> str:
    command = [
        tool("llama-perplexity"),
        "-m",
        gguf,
        "-c",
        512,
        "-b",
        512,
        "--kl-divergence-base",
        base,
        *flags,
    ]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def compare(repo: str, mixes: list[str], text: Path, chunks: int, folder: Path) -> Curves:
    """Prints a row for each mix. One search serves all the sizes."""
    source, base, curves = published(repo), folder / "base", Curves({who: [] for who in COLOURS})

    convert = [sys.executable, "-c", CONVERT, source, folder / "{ftype}.gguf"]
    measure([*convert, "f32", *mixes])
    perplexity(folder / "f32.gguf", base, "-f", text, "--chunks", chunks)
    sizes = [f"{(folder / f'{mix}.gguf').stat().st_size}b" for mix in mixes]
    cost = measure([*convert, *sizes])
    for mix, size in zip(mixes, sizes, strict=True):
        for who, file in zip(COLOURS, (folder / f"{mix}.gguf", folder / f"{size}.gguf"), strict=True):
            found = re.findall(r"Mean +KLD: +([\d.]+)", perplexity(file, base, "--kl-divergence"))
            curves[who].append((mix.upper(), file.stat().st_size, float(found[0])))
        (_, bytes_, theirs), (_, _, ours) = (each[-1] for each in curves.values())
        tried = json.loads((folder / f"{size}.gguf.manifest.json").read_text())["plan"]["tried"]
        cells = [repo.partition("/")[2], mix.upper(), f"{bytes_ / 1e6:.0f} MB", f"{theirs:.4f}", f"{ours:.4f}"]
        cells += [f"{ours / theirs:.2f}", ", ".join(f"{each['name']} {each['kl']}" for each in tried)]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"The search for {len(sizes)} sizes: {cost.seconds:.0f} s, {cost.peak_bytes / 1e9:.1f} GB", flush=True)
    return curves


def panel(name: str, curves: Curves, left: int) -> list[str]:
    sizes, kls = ([point[i] for points in curves.values() for point in points] for i in (1, 2))

    def place(size: int, kl: float) -> tuple[int, int]:
        across = (size - min(sizes)) / (max(sizes) - min(sizes) or 1)
        down = math.log(max(kls) / kl) / (math.log(max(kls) / min(kls)) or 1)
        return round(left + 50 + 170 * across), round(65 + 170 * down)

    parts = [f'<text x="{left + 135}" y="40" text-anchor="middle" font-weight="bold">{name}</text>']
    parts.append(f'<path d="M{left + 10} 50V250H{left + 270}" fill="none" stroke="#8c959f"/>')
    for (who, points), shift, anchor in zip(curves.items(), (6, -6), ("start", "end"), strict=True):
        line = " ".join("{},{}".format(*place(*point[1:])) for point in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{COLOURS[who]}"/>')
        for label, size, kl in points:
            x, y = place(size, kl)
            parts.append(f'<circle cx="{x}" cy="{y}" r="3" fill="{COLOURS[who]}"/>')
            parts.append(f'<text x="{x + shift}" y="{y + 3 - shift}" text-anchor="{anchor}">{kl:.2g}</text>')
            for row, word in enumerate((f"{size / 1e6:.0f} MB", label) * (shift > 0)):
                parts.append(f'<text x="{x}" y="{264 + 13 * row}" text-anchor="middle">{word}</text>')
    return parts


def chart(results: dict[str, Curves]) -> str:
    key = ", ".join(f'<tspan fill="{colour}">{who}</tspan>' for who, colour in COLOURS.items())
    parts = [f'<text x="10" y="16">Mean KL, on a log scale, against size: {key}</text>']
    parts += [part for i, (name, curves) in enumerate(results.items()) for part in panel(name, curves, 285 * i)]
    frame = f'width="{285 * len(results)}" height="290" font-family="sans-serif" font-size="11"'
    ground = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', ground, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="what quality is measured on, such as WikiText-2's test set")
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--mixes", nargs="+", default=["q3_k_m", "q4_k_m", "q5_k_m"])
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens")
    parser.add_argument("--chart", type=Path, help="plot KL against size in this SVG file")
    arguments, results = parser.parse_args(), {}
    print("| Model | Mix | Size | Its KL | `--fit` | Ratio | On the calibration text |")
    for repo in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            found = compare(repo, arguments.mixes, arguments.text, arguments.chunks, Path(folder))
        results[repo.partition("/")[2]] = found
    if arguments.chart:
        arguments.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
