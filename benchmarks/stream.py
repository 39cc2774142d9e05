"""Times `convert --stream` beside downloading first, from a hub on loopback whose rate is capped."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.measure import PORTKIT, measure, published
from tests.hub import serving

WAYS = {
    "download, then convert with `--no-verify`": ["--no-verify"],
    "`--stream --no-verify`": ["--stream", "--no-verify"],
    "`--stream`": ["--stream"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-410m")
    parser.add_argument("--rate", type=float, default=100, help="in MB/s")
    arguments = parser.parse_args()
    folder = published(arguments.model)
    size = (folder / "model.safetensors").stat().st_size
    print("| Type | How | Time | Against the first | Fetched, in sources | Peak memory | Disk |")
    with serving() as hub:
        hub.add_folder(arguments.model, folder)
        hub.rate = arguments.rate * 1e6
        for outtype in ("q8_0", "q4_k_m"):
            costs, outputs = [], []
            for how, flags in WAYS.items():
                with tempfile.TemporaryDirectory() as scratch:
                    os.environ.update(HF_ENDPOINT=hub.url, HF_HUB_CACHE=f"{scratch}/hub", HF_HUB_DISABLE_XET="1")
                    hub.served.clear()
                    flags = [*flags, "--outtype", outtype, "-o", f"{scratch}/m.gguf", "--skip-check", "miniature"]
                    costs.append(cost := measure([*PORTKIT, "convert", arguments.model, *flags], Path(scratch)))
                    outputs.append(json.loads(Path(scratch, "m.gguf.manifest.json").read_text())["outputs"])
                assert outputs[0] == outputs[-1]
                cells = [outtype, how, f"{cost.seconds:.0f} s", f"{cost.seconds / costs[0].seconds:.2f}"]
                cells += [f"{hub.served['model.safetensors'] / size:.2f}"]
                cells += [f"{each / 1e9:.2f} GB" for each in (cost.peak_bytes, cost.disk_bytes)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
