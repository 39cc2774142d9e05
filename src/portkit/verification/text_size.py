"""Chooses how many tokens a proof runs.

A fault in a weight or a setting shows at almost every position. So a large model needs only a few tokens, and its
proof then costs little more than reading its weights.
"""

import math

from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import CHUNKS

SMALL = 2 * 10**8  # parameters, up to which the whole text takes a few seconds
WORK = 10**11  # parameters times tokens
LEAST = 32  # tokens
VISITS = 4  # to each expert on average, which leaves about one in fifty without a token


def active_parameters(model: GgufModel) -> float:
    """Return the number of parameters that one token goes through."""
    sizes = {name: math.prod(tensor.shape) for name, (_, tensor) in model.tensors.items()}
    return max(1, sum(size / _sparsity(model) if "_exps" in name else size for name, size in sizes.items()))


def _sparsity(model: GgufModel) -> float:
    experts, used = (model.header.setting(key) for key in ("expert_count", "expert_used_count"))
    return experts / used if type(experts) is type(used) is int and experts and used else 1


def affordable_tokens(model: GgufModel, work: int = WORK) -> int:
    learned = model.tensors.get("position_embd.weight")  # only running a position shows that its row is right
    least = learned[1].shape[0] if learned else LEAST
    return max(least, int(work / active_parameters(model)), math.ceil(VISITS * _sparsity(model)))


def text_size(model: GgufModel, longest: int) -> tuple[int, int]:
    """Return the length and the number of the passages that prove this model."""
    return (longest, CHUNKS) if active_parameters(model) <= SMALL else (min(longest, affordable_tokens(model)), 1)
