"""Times a proven conversion to Q4_K_M beside upstream's tools, which prove nothing. It needs 30 GB of free disk."""

import argparse
import os
import shlex
import shutil
from functools import partial
from pathlib import Path

from benchmarks import large
from benchmarks.measure import PORTKIT, Cost, measure, published, tool
from benchmarks.speed import TOKENIZER, checksums, converters, forget_hashes, warm
from portkit.system.machine import cores
from portkit.system.workspace import workspace

ALLOWED = 2 * 10**9  # bytes of memory that each of portkit's processes may allocate
MODELS = {
    "2 layers of an 8B": lambda folder: large.dense(folder, published(TOKENIZER), 2),
    "20 layers of an 8B": lambda folder: large.dense(folder, published(TOKENIZER), 20),
    "SmolLM2-1.7B-Instruct": lambda _: published("HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "6 layers of a 30B MoE": lambda folder: large.mixture(folder, published(TOKENIZER), 6),
}


def timed(source: Path, folder: Path, *steps: list[object], limit: int | None = None) -> Cost:
    warm(source)
    commands = [f"ulimit -d {limit // 1024}"] if limit else []
    return measure(["sh", "-c", " && ".join([*commands, *(shlex.join(map(str, step)) for step in steps)])], folder)


def row(name: str, source: Path, folder: Path) -> str:
    (ours, theirs), output, lossless = converters(folder), folder / "out.gguf", folder / "lossless.gguf"
    run, size = partial(timed, source, folder), sum(path.stat().st_size for path in source.glob("*.safetensors"))
    measure([*PORTKIT, "inspect", source, "--prove"])  # its miniature is run once, and remembered
    upstream = run(
        [*theirs, source, "--outtype", "auto", "--outfile", lossless],
        [tool("llama-quantize"), lossless, output, "q4_k_m", cores()],
    )
    expected, costs = checksums(output), []
    lossless.unlink()
    for flags in ([], ["--verify", "--strict"]):
        output.unlink()
        forget_hashes(source)
        costs.append(run([*ours, source, "--outtype", "q4_k_m", "--outfile", output, *flags], limit=ALLOWED))
        assert checksums(output) == expected
    plain, proven = costs
    afterwards = run([*PORTKIT, "verify", output, "--source", source, "--strict"], limit=ALLOWED)
    cells = [f"{name}, {size / 1e9:.1f} GB", f"{upstream.seconds:.0f} s", f"{plain.seconds:.0f} s"]
    cells += [
        f"{proven.seconds:.0f} s, {upstream.seconds / proven.seconds:.1f}x",
        f"{proven.machine_bytes / 1e9:.2f} GB",
    ]
    cells += [f"{proven.disk_bytes / output.stat().st_size:.2f}", f"{afterwards.seconds:.0f} s"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    print("| Checkpoint | Upstream | With `--no-verify` | `convert` | Its memory | Its disk, in outputs | `verify` |")
    print("|---" * 7 + "|")
    with workspace() as folder:
        os.environ["TMPDIR"] = str(folder)  # so that temporary files count as disk
        for command in converters(folder):  # each compiles what it needs, once
            measure([*command, published(TOKENIZER), "--outtype", "q8_0", "--outfile", folder / "out.gguf"])
        for name in parser.parse_args().models:
            (folder / "out.gguf").unlink()
            print(row(name, MODELS[name](folder / "source"), folder), flush=True)
            shutil.rmtree(folder / "source", ignore_errors=True)


if __name__ == "__main__":
    main()
