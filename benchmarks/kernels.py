"""Million weights a CPU second, for each kernel and for ggml's quantizer, on random bf16 rows of 3,072."""

import time
from functools import partial
from timeit import repeat

import numpy as np
import torch

from portkit.quantization import quantizers
from portkit.runtime.build import build_planner

TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


def main() -> None:
    torch.manual_seed(0)
    values, library = (torch.randn(340, 3072) * 0.02).bfloat16(), min(build_planner().glob("*ggml-base.*"))
    rows, importance = values.view(torch.uint8).numpy(), np.random.default_rng(0).lognormal(0, 2, 3072).astype("f4")

    def rate(quantize: quantizers.Quantizer, guide: object) -> float:
        return values.numel() / min(repeat(lambda: quantize(rows, guide), timer=time.thread_time, number=1)) / 1e6

    print(f"{torch.backends.cpu.get_cpu_capability()}\n\n| Type | ggml | portkit | With a matrix: ggml | portkit |")
    print("|---" * 5 + "|")
    for name in TYPES:
        pair = (partial(quantizers.by_ggml, library, "BF16", name), quantizers.kernel("BF16", name))
        rates = ([rate(each, guide) for each in pair] for guide in (None, importance))
        print(f"| {name} |", *(f"{theirs:.0f} | {ours:.0f}, {ours / theirs:.1f}x |" for theirs, ours in rates))


if __name__ == "__main__":
    main()
