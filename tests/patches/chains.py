"""Runs in a worker: streams random chains of lazy operations, and notes where that differs from upstream's result."""

import random

import gguf
import torch

from portkit.patching import lazy_tensors
from portkit.wrappers.vendor import loaded

folder = globals()["FOLDER"]
lazy = loaded[0]["LazyTorchTensor"]
stored = gguf.utility.SafetensorsLocal(folder / "t.safetensors").tensors["t"]
lazy_tensors.PIECE, lazy_tensors.SLAB = 96, 200


def doubled_in_place(t):
    t *= 2
    return t


OPERATIONS = [
    lambda t: t.transpose(0, -1),
    lambda t: t.transpose(0, -1).contiguous(),
    lambda t: t.reshape(-1, t.shape[-1]),
    lambda t: t.flatten(),
    lambda t: t.unsqueeze(0),
    lambda t: t[: max(1, len(t._meta) // 2)],
    lambda t: t[..., ::2],
    lambda t: t.chunk(2)[-1],
    lambda t: t.flip(0),
    lambda t: t + 1,
    lambda t: t.half().float(),
    lambda t: torch.cat([t, t * 3]),
    lambda t: torch.cat([t, t], dim=-1),
    lambda t: torch.stack([t, t.flip(0)], 0),
    lambda t: torch.stack([t, t], 1),
    doubled_in_place,
]


def build(chain):
    tensor = lazy.from_local_tensor(stored).to(torch.float32)
    for number in chain:
        tensor = OPERATIONS[number](tensor)
    return tensor


generator, mismatches, chains = random.Random(0), [], 300
for _ in range(chains):
    chain = generator.choices(range(len(OPERATIONS)), k=generator.randint(0, 4))
    streamed = torch.cat([load().float() for load in lazy_tensors.Pieces(1).of(build(chain).numpy())])
    if not torch.equal(streamed, lazy.to_eager(build(chain)).flatten()):
        mismatches.append(chain)
(folder / "mismatches").write_text(f"{mismatches} of {chains}")
