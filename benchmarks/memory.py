"""Peak memory on a Qwen3.5-MoE NVFP4 checkpoint of 4 and of 40 layers, with and without lazy packing."""

from pathlib import Path
from unittest import mock

import torch

from benchmarks.measure import PORTKIT, measure
from portkit.system.workspace import workspace
from tests.inputs import qwen35, reported

SIZES = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 72, "tie_word_embeddings": True}


def random_bytes(weight: torch.Tensor, *_: object) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    rows, columns = weight.shape
    stored = {
        "weight": torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8),
        "weight_scale": torch.randint(64, 120, (rows, columns // 16), dtype=torch.uint8).view(qwen35.FP8),
        "weight_scale_2": torch.tensor(1e-4),
        "input_scale": torch.tensor(3e-3),
    }
    return stored, torch.zeros(1)


def make(folder: Path, layers: int) -> Path:
    """About 62 MB a layer, with no float twin."""
    draw, write, tokenizer = qwen35.draw, qwen35.write, reported.write_small_tokenizer(folder / "tokenizer")
    with mock.patch.multiple(
        qwen35,
        draw=lambda name, shape, seed: (
            torch.empty(shape, device="meta") if ".experts." in name else draw(name, shape, seed)
        ),
        encode=random_bytes,
        write=lambda target, *rest: target.name == "model" and write(target, *rest),
    ):
        qwen35.make(
            qwen35.Recipe(folder, tokenizer, arch="moe", mtp="absent", config=SIZES | {"num_hidden_layers": layers})
        )
    return folder / "model"


def main() -> None:
    torch.manual_seed(0)
    with workspace() as folder:
        models = [make(folder, 4).rename(folder / "4"), make(folder, 40).rename(folder / "40")]
        print("| Packing | 4 layers | 40 layers | Ratio |\n|---|---|---|---|")
        for name, flags in (("lazy", []), ("upstream's", ["--without", "nvfp4_lazy_packing"])):
            small, large = (
                measure([*PORTKIT, "convert", each, "--no-verify", "--outfile", folder / "out.gguf", *flags])
                for each in models
            )
            peaks = f"{small.peak_bytes / 1e9:.2f} GB | {large.peak_bytes / 1e9:.2f} GB"
            print(f"| {name} | {peaks} | {large.peak_bytes / small.peak_bytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
