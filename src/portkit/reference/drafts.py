"""Runs a checkpoint's draft (MTP) layers, which transformers doesn't load. For workers only.

A draft layer is one more decoder layer. Its input is a projection of the next token's embedding and the model's last
hidden state. So it is loaded in the place of the last layer, in a second copy of the model.
"""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.reference import layers
from portkit.reference.structure import decoder_layers

# The norm of the embedding, the norm of the hidden state and the projection, as DeepSeek and as Qwen name them.
ENTRIES = (
    ("{layer}enorm", "{layer}hnorm", "{layer}eh_proj"),
    ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"),
)


@dataclass(frozen=True)
class Draft:
    model: Any  # the copy that has it as its last layer
    norms: list[Any]
    projection: Any

    def run(self, ids: Any, hidden: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run it on the model's last hidden states. `args` and `kwargs` are the last layer's other arguments."""
        following = self.model.get_input_embeddings()(ids.roll(-1, 1))
        joined = torch.cat([norm(each) for norm, each in zip(self.norms, (following, hidden), strict=True)], -1)
        decoder_layers(self.model)[-1](torch.nn.functional.linear(joined, self.projection), *args, **kwargs)


def load_drafts(checkpoint: Checkpoint, depth: int, count: int, load: Callable[[Checkpoint], Any]) -> Iterator[Draft]:
    """Yield each draft layer of a decoded checkpoint, for as long as their tensors have known names."""
    names = [name for name in checkpoint.tensors if not OTHER_TOWERS.search(name) and not name.startswith("mtp.")]
    stem = next((match[1] for name in names if (match := re.match(rf"(.*layers\.){depth - 1}\.", name))), "")
    last = f"{stem}{depth - 1}."
    for number in range(count):
        for prefix, entry in zip((f"{stem}{depth + number}.", f"mtp.layers.{number}."), ENTRIES, strict=True):
            if all(stored := [checkpoint.tensors.get(f"{each.format(layer=prefix)}.weight") for each in entry]):
                break
        else:
            return
        kept = {name: info for name, info in checkpoint.tensors.items() if not name.startswith(last)}
        moved = {last + name.removeprefix(prefix): info for name, info in kept.items() if name.startswith(prefix)}
        model = load(replace(checkpoint, tensors=kept | moved, derived=True))
        *scales, projection = filter(None, stored)
        norms = [copy.deepcopy(model.get_decoder().norm) for _ in scales]
        for norm, scale in zip(norms, scales, strict=True):
            norm.weight.data = tensors.load(scale).float()
        yield Draft(model, norms, layers.lazy_weight(last, projection).float())
