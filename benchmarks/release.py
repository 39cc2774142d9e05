"""Times `portkit release` beside the same types from upstream's tools, and checks that their tensors are the same."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import large
from benchmarks.measure import PORTKIT, measure, published, tool
from benchmarks.speed import TOKENIZER, checksums, converters
from portkit.verification.quality import TEXT

TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs")
MODELS = (TOKENIZER, "EleutherAI/pythia-410m", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "2")


def upstreams(source: Path, folder: Path) -> tuple[float, float]:
    """The seconds to make the files, and then to measure each one's KL on as many tokens as portkit does."""
    lossless = folder / "lossless.gguf"
    steps = [[*converters(folder)[1], source, "--outtype", "auto", "--outfile", lossless]]
    steps += [[tool("llama-quantize"), lossless, folder / f"{each}.gguf", each] for each in TYPES]
    score = [tool("llama-perplexity"), "-c", 256, "--chunks", 16, "--kl-divergence-base", folder / "base", "-m"]
    scores = [[*score, lossless, "-f", TEXT], *([*score, folder / f"{t}.gguf", "--kl-divergence"] for t in TYPES)]
    return sum(measure(each).seconds for each in steps), sum(measure(each).seconds for each in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), help="hub ids, or numbers of an 8B's layers")
    print(
        "| Model | Upstream | Upstream's KL runs | `release` | Speed against their sum | A second run | Peak memory |"
    )
    for repo in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            source = (
                large.dense(folder / "large", published(TOKENIZER), int(repo)) if repo.isdigit() else published(repo)
            )
            measure([*PORTKIT, "inspect", source, "--prove"])  # its miniature is run once, and remembered
            command = [*PORTKIT, "release", source, "--types", ",".join(TYPES), "--outdir", folder / "ours"]
            command += ["--no-calibration"]
            ours, again, (made, scored) = measure(command), measure(command), upstreams(source, folder)
            for each in TYPES[1:]:  # portkit's Q8_0 is the converter's, and not the quantizer's
                (own,) = folder.glob(f"ours/*-{each.upper()}.gguf")
                assert checksums(own) == checksums(folder / f"{each}.gguf")
        cells = [
            repo.partition("/")[2] or f"{repo} layers of an 8B",
            f"{made:.0f} s",
            f"{scored:.0f} s",
            f"{ours.seconds:.0f} s",
        ]
        cells += [
            f"{(made + scored) / ours.seconds:.1f}x",
            f"{again.seconds:.0f} s",
            f"{ours.machine_bytes / 1e9:.1f} GB",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
