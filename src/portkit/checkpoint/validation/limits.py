"""Refuses absurd counts in a config. Upstream and transformers build lists that long before they read a tensor."""

import re
from collections.abc import Iterator
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.tokenizer.vocabulary import MOST_TOKENS
from portkit.checks import Findings

LAYER_COUNTS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "hybrid_override_pattern",
    "layers_block_type",
)
MOST_LAYERS, MOST_WIDTH = 10_000, 2**24
SPARE_LAYERS = 64  # a config may claim this many extra layers and still get the error that lists missing tensors
LIMITS = {  # the first pattern that matches a key sets its limit
    r"(.*_)?(seed|ids?|index|theta|base|hash\w*)|.*(model_max|freq|timescale|sampl).*": float("inf"),
    r".*(param|model_size|tokens|steps|train|total|examples|bytes|flops).*": float("inf"),  # bookkeeping
    r".*(position|window|length|_len\b|ctx|context|chunk|cache|max_new).*": 2**32 - 1,  # a GGUF's uint32
    r"(?!.*per_)(.*_)?(layers?|depth|blocks)": MOST_LAYERS,
    r"vocab_size": MOST_TOKENS,
    r"(?!.*per_)(.*_)?(heads?|head_kv|experts?|groups?|labels|head_(dim|size)|kernel(_size)?|kv_channels|d_kv)": 2**17,
    r"(?!.*(vocab|gram))((.*_)?(size|dim|rank|embd|inner|width|expand)|(num|n|d)_.*)": MOST_WIDTH,
    r".*_size": 2**32 - 1,
}


def _integers(value: Any, path: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if not re.search(r"^quantization|label2id|_params$", key):
                yield from _integers(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for item in value:
            yield from _integers(item, path)
    elif type(value) is int:
        yield path, value


def check_limits(checkpoint: Checkpoint, findings: Findings, widths: bool = True) -> None:
    """Refuse counts outside their limits. A real tensor's width is allowed, so `widths` needs the tensors read."""
    widest = max([MOST_WIDTH, *(max(info.shape, default=0) for info in checkpoint.tensors.values())])
    lowest = dict.fromkeys(LAYER_COUNTS, 0) | {"vocab_size": -1}  # some configs say -1 for "ask the tokenizer"
    integers = {key: value for key, value in checkpoint.settings.items() if type(value) is int}
    negative = [(key, integers[key]) for key, minimum in lowest.items() if integers.get(key, 0) < minimum]
    for path, count in (*negative, *(each for each in _integers(checkpoint.config) if each[1] > MOST_LAYERS)):
        maximum = next((limit for keys, limit in LIMITS.items() if re.fullmatch(keys, path.rpartition(".")[2])), count)
        if not 0 <= count <= maximum and (maximum != MOST_WIDTH or (widths and count > widest)):
            findings.refuse(
                f"config.json: {path} is {count}, outside the limits of 0 to {maximum:,}. Fix it.",
                "shapes" if maximum == MOST_WIDTH else None,
            )


def check_depth(checkpoint: Checkpoint, findings: Findings) -> None:
    key = next((key for key in LAYER_COUNTS if type(checkpoint.settings.get(key)) is int), None)
    stored = len({match[0] for name in checkpoint.tensors if (match := re.search(r"\.\d+\.", name))})
    if key and (count := checkpoint.settings[key]) > stored + SPARE_LAYERS:
        findings.refuse(
            f"config.json has {key} = {count}, and the weights hold {stored} layers. Download the weights again, "
            "or restore the config that was saved with them."
        )
