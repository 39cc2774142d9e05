"""Runs Intel's auto-round beside `--rounding gptq`.

It needs `make .venv/quantizers .venv/formats .venv/sentence-transformers`.
"""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.fit import mean_kl, save_base
from benchmarks.measure import PORTKIT, measure, published
from portkit.fitting.calibration_text import DEFAULT_TEXT
from portkit.system.workspace import workspace
from portkit.upstream.tree import location, pin

GROUPS = ("quantizers", "formats", "sentence-transformers")
AUTO_ROUND = """
import importlib.machinery, json, sys
from pathlib import Path
from unittest import mock
sys.modules["datasets"] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec("datasets", None))  # unused
import torch, transformers
from auto_round import AutoRound
source, text, mix, steps, folder = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
for key, value in json.loads(Path(source, "config.json").read_text()).items():  # the converter reads the older names
    vars(model.config).setdefault(key, value)
if not model.config.tie_word_embeddings:  # or auto-round leaves out a head that transformers has renamed
    type(model)._tied_weights_keys = {}
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
transformers.AutoConfig.from_pretrained = mock.Mock(return_value=model.config)
ids = tokenizer(Path(text).read_text(encoding="utf-8"))["input_ids"]
passages = list(torch.tensor(ids[: len(ids) // 512 * 512]).view(-1, 1, 512))
options = dict(dataset=passages, nsamples=len(passages), seqlen=512, batch_size=2, amp=False, low_cpu_mem_usage=False)
rounder = AutoRound(model, tokenizer, scheme=f"gguf:{mix}", iters=int(steps), **options)
rounder.quantize_and_save(folder, format=f"gguf:{mix}")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="what quality is measured on, such as WikiText-2's test set")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--mixes", nargs="+", default=["q3_k_s", "q4_k_s"])
    parser.add_argument("--steps", nargs="+", type=int, default=[0, 200], help="of auto-round's tuning")
    arguments = parser.parse_args()
    source, tree = published(arguments.model), location(pin())
    path = os.pathsep.join(map(str, [tree / "gguf-py", *(Path(sys.prefix, group) for group in GROUPS)]))
    peer = ["env", f"PYTHONPATH={path}", f"LLAMA_CPP_ROOT={tree}", sys.executable, "-Bc", AUTO_ROUND]
    with workspace() as folder:
        save_base(source, arguments.text, 10, folder)
        os.chdir(folder)  # auto-round leaves a folder there
        for mix in arguments.mixes:
            ours = [*PORTKIT, "convert", source, "--outtype", mix, "--no-verify", "--overwrite", "-o", "out/a.gguf"]
            methods = {"llama-quantize": [*ours, "--calibration", DEFAULT_TEXT], "GPTQ": [*ours, "--rounding", "gptq"]}
            methods |= {f"auto-round, {n} steps": [*peer, source, DEFAULT_TEXT, mix, n, "out"] for n in arguments.steps}
            for name, command in methods.items():
                seconds = measure(command).seconds
                gguf = next(Path("out").rglob("*.gguf")).replace(folder / "a.gguf")
                cells = [mix.upper(), name, f"{gguf.stat().st_size / 1e6:.1f} MB", f"{mean_kl(gguf):.4f}"]
                print(f"| {' | '.join(cells)} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
