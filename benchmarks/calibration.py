"""Measures how the peak memory of `--fit --rounding gptq` grows with a model's depth, on random weights."""

import argparse

from benchmarks import large
from benchmarks.measure import PORTKIT, measure, published
from benchmarks.speed import TOKENIZER
from portkit.system.workspace import workspace

FLAGS = (
    "--fit",
    "5bpw",
    "--rounding",
    "gptq",
    "--calibration-tokens",
    1024,
    "--no-verify",
    "--skip-check",
    "miniature",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096, help="the hidden size; 4096 gives an 8B's layers")
    width, peaks = parser.parse_args().width, []
    for layers in (2, 20):
        with workspace() as folder:
            source = large.dense(folder / "source", published(TOKENIZER), layers, width)
            cost = measure([*PORTKIT, "convert", source, *FLAGS, "-o", folder / "out.gguf"])
        peaks.append(cost.machine_bytes)
        print(
            f"{layers} layers: {peaks[-1] / 1e9:.2f} GB, {peaks[-1] / peaks[0]:.2f}x, {cost.seconds:.0f} s", flush=True
        )


if __name__ == "__main__":
    main()
