"""Times `portkit convert FILE.gguf` beside llama-quantize, and checks that they write the same bytes."""

import argparse
import filecmp
import shutil

from benchmarks import large
from benchmarks.measure import PORTKIT, measure, published, tool
from benchmarks.speed import TOKENIZER, warm
from portkit.system.machine import cores
from portkit.system.workspace import workspace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20, help="of an 8B")
    with workspace() as folder:
        source = large.dense(folder / "source", published(TOKENIZER), parser.parse_args().layers)
        whole, ours, theirs = (folder / f"{name}.gguf" for name in ("whole", "ours", "theirs"))
        measure([*PORTKIT, "convert", source, "--outtype=bf16", "-o", whole, "--no-verify", "--skip-check=miniature"])
        shutil.rmtree(source)
        warm(whole)
        upstream = measure([tool("llama-quantize"), whole, theirs, "q4_k_m", cores()])
        warm(whole)
        own = measure([*PORTKIT, "convert", whole, "--outtype", "q4_k_m", "-o", ours])
        assert filecmp.cmp(ours, theirs, shallow=False)
        print(f"{whole.stat().st_size / 1e9:.1f} GB: llama-quantize {upstream.seconds:.0f} s")
        print(f"portkit {own.seconds:.0f} s, {upstream.seconds / own.seconds:.1f}x, in {own.peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
