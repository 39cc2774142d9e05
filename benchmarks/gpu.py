"""Times the imatrix and GPTQ with a CUDA GPU and without it, on random weights with an 8B's layers.

This script has not been run yet.
"""

import argparse

from benchmarks import large
from benchmarks.measure import PORTKIT, measure, published
from benchmarks.speed import TOKENIZER
from portkit.system.workspace import workspace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=16384)
    arguments = parser.parse_args()
    with workspace() as folder:
        source = large.dense(folder / "source", published(TOKENIZER), arguments.layers)
        measure([*PORTKIT, "inspect", source, "--prove"])  # its miniature is run once, and remembered
        commands = {
            "imatrix": ["imatrix", source, "-o", folder / "a.imatrix"],
            "GPTQ, with the proof": ["convert", source, "--outtype=q4_k_m", "--rounding=gptq", "-o", folder / "b.gguf"],
        }
        for name, command in commands.items():
            command = [*PORTKIT, *command, "--overwrite", "--calibration-tokens", arguments.tokens]
            gpu, cpu = (measure(["env", f"CUDA_VISIBLE_DEVICES={visible}", *command]).seconds for visible in ("0", ""))
            print(f"| {name} | {cpu:.0f} s | {gpu:.0f} s | {cpu / gpu:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
