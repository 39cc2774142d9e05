"""Peak memory of merging a LoRA onto an NF4 base, at two sizes. The weights are random."""

import json
from pathlib import Path

import peft
import torch
import transformers as tf
from safetensors.torch import save_file

from benchmarks.measure import PORTKIT, measure
from portkit.system.workspace import workspace
from tests.inputs import reported

WIDTH, RANK = 2048, 16


def nf4(rows: int, columns: int) -> dict[str, torch.Tensor]:
    state = dict(quant_type="nf4", blocksize=64, dtype="bfloat16", shape=[rows, columns])
    return {
        "weight": torch.randint(256, (rows * columns // 2, 1), dtype=torch.uint8),
        "weight.absmax": torch.rand(rows * columns // 64) / 20,
        "weight.quant_map": torch.linspace(-1, 1, 16),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }


def make(folder: Path, layers: int) -> int:
    """Returns the number of parameters."""
    config = tf.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=16,
        vocab_size=1024,
    )
    with torch.device("meta"):
        model = tf.LlamaForCausalLM(config)
    base, pairs = {}, {}
    for name, weight in model.named_parameters():
        if (module := name.removesuffix(".weight")).endswith("_proj"):
            base |= {f"{module}.{part}": each for part, each in nf4(*weight.shape).items()}
            pairs[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, weight.shape[1]) / 100
            pairs[f"base_model.model.{module}.lora_B.weight"] = torch.randn(weight.shape[0], RANK) / 100
        else:
            base[name] = torch.randn(weight.shape).bfloat16()
    config.update(dict(architectures=["LlamaForCausalLM"], quantization_config=dict(quant_method="bitsandbytes")))
    config.save_pretrained(reported.write_small_tokenizer(folder / "base"))
    peft.LoraConfig(r=RANK, target_modules=reported.PROJECTIONS).save_pretrained(folder / "adapter")
    save_file(base, folder / "base/model.safetensors")
    save_file(pairs, folder / "adapter/adapter_model.safetensors")
    return model.num_parameters()


def main() -> None:
    torch.manual_seed(0)
    print("| Parameters | In float32 | Time | Peak | Against the first |\n|---|---|---|---|---|")
    peaks = []
    for layers in (4, 40):
        with workspace() as folder:
            count = make(folder, layers)
            flags = ["--merge-lora", folder / "adapter", "--outtype", "q8_0", "--skip-check", "miniature"]
            cost = measure(
                [*PORTKIT, "convert", folder / "base", "--no-verify", *flags, "--outfile", folder / "out.gguf"]
            )
        peaks.append(cost.peak_bytes)
        cells = (
            f"{4 * count / 1e9:.1f} GB | {cost.seconds:.0f} s | {peaks[-1] / 1e9:.2f} GB | {peaks[-1] / peaks[0]:.2f}"
        )
        print(f"| {count / 1e9:.2f} billion | {cells} |", flush=True)


if __name__ == "__main__":
    main()
