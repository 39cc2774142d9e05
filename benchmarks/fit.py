"""Compares `--fit` and `--rounding gptq` with llama.cpp's mixes of the same size, by llama-perplexity on other text."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import PORTKIT, measure, published, tool
from portkit.conversion.manifest import SUFFIX, Manifest
from portkit.system.workspace import workspace

SMALL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-410m"
LARGE, MIXTURE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = (f"{LARGE},q4_k_m,fit,fit+gptq", f"{PYTHIA},q3_k_m,gptq", f"{SMALL},q4_0,gptq", f"{MIXTURE},q4_k_m,gptq")
CONTEXT = 256


def perplexity(gguf: Path, base: Path, *flags: object) -> str:
    command = [tool("llama-perplexity"), "-m", gguf, "-c", CONTEXT, "-b", CONTEXT, "--kl-divergence-base", base, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def save_base(source: Path, text: Path, chunks: int, folder: Path) -> None:
    """Save the f32 file's predictions, which `mean_kl` compares with."""
    measure([*PORTKIT, "convert", source, "--outtype", "f32", "-o", folder / "f32.gguf", "--no-verify"])
    perplexity(folder / "f32.gguf", folder / "base", "-f", text, "--chunks", chunks)
    (folder / "f32.gguf").unlink()


def mean_kl(gguf: Path) -> float:
    return float(re.findall(r"Mean +KLD: +([\d.]+)", perplexity(gguf, gguf.with_name("base"), "--kl-divergence"))[0])


def compare(case: str, text: Path, chunks: int, folder: Path) -> None:
    """Print a row for each method. The mix gets the imatrix that the first method leaves."""
    name, mix, *methods = case.split(",")
    source, theirs, ours = published(name), folder / "mix.gguf", folder / "a.gguf"
    convert, their_kl = [*PORTKIT, "convert", source, "--overwrite"], 0.0
    save_base(source, text, chunks, folder)
    measure([*convert, "--outtype", mix, "-o", theirs, "--no-verify"])
    size = theirs.stat().st_size
    for method in methods:
        flags = ["--fit", size] if "fit" in method else ["--outtype", mix]
        cost = measure([*convert, *flags, *["--rounding", "gptq"] * ("gptq" in method), "-o", ours])
        if not their_kl:
            measure([*convert, "--outtype", mix, "-o", theirs, "--imatrix", folder / "a.imatrix", "--no-verify"])
            their_kl = mean_kl(theirs)
        cells = [Path(name).name, f"{mix.upper()}, {size / 1e6:.0f} MB", f"{their_kl:.4f}", method]
        cells += [f"{(kl := mean_kl(ours)):.4f}", f"{kl / their_kl:.2f}"]
        cells += [f"{cost.seconds / 60:.1f} ({cost.cpu_seconds / 60:.0f})", f"{cost.machine_bytes / 1e9:.1f} GB"]
        print(f"| {' | '.join(cells)} |", flush=True)
        if "gptq" in method:  # None if it was no better than plain rounding
            print(f"GPTQ's own trial: {Manifest.read(Path(f'{ours}{SUFFIX}')).rounding}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="what quality is measured on, such as WikiText-2's test set")
    parser.add_argument("cases", nargs="*", default=CASES, help="MODEL,MIX,METHOD...: gptq, fit or fit+gptq")
    parser.add_argument("--chunks", type=int, default=10, help=f"of {CONTEXT} tokens")
    arguments = parser.parse_args()
    print("| Model | Mix | Its KL | Method | KL | Ratio | Minutes (of CPU) | Memory |", "|---" * 8 + "|", sep="\n")
    for case in arguments.cases:
        with workspace() as folder:
            compare(case, arguments.text, arguments.chunks, folder)


if __name__ == "__main__":
    main()
