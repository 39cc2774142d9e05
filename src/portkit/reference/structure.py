"""Finds the parts of a transformers model that calibration works with: its layers, experts and embedding tables."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portkit.reference.lazy_weights import LazyWeight

FORCED_TOKENS = 64


def decoder_layers(model: Any) -> list[Any]:
    """Return the language model's layers, which are the list of modules with the most weights."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    lists = (each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList))
    return list(max(lists, key=lambda each: sum(map(torch.numel, each.parameters())), default=()))


def wrap_layers(model: Any, wrapper: Callable[..., Any]) -> None:
    """Have each layer call `wrapper(number, forward, *args, **kwargs)` in place of its own forward."""
    for number, layer in enumerate(decoder_layers(model)):
        layer.forward = partial(wrapper, number, layer.forward)


def use_fused_attention(model: Any) -> None:
    """Use torch's attention kernel, which keeps no attention matrix, if it computes the same for this model."""
    config = model.config.get_text_config()
    if getattr(model, "_supports_sdpa", False) and not getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("sdpa")


@contextmanager
def forcing_experts(model: Any) -> Iterator[None]:
    """In the block, each set of experts also sends some of its tokens through every expert, and discards the result."""

    def force(experts: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        if len(given := [*args, *kwargs.values()]) == 3:  # the states, each one's experts, and their weights
            states = given[0].flatten(0, -2)[-FORCED_TOKENS:]
            for expert in range(experts.num_experts):
                experts.forward(states, torch.full((len(states), 1), expert), torch.ones(len(states), 1))

    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__.endswith("Experts") and hasattr(module, "num_experts"):
                stack.enter_context(module.register_forward_hook(force, with_kwargs=True))
        yield


class OnLookup(TorchFunctionMode):  # type: ignore[misc]
    """In this thread's block, the rows that are looked up in a lazy embedding table pass through a function."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        super().__init__()
        self.change = change

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.embedding and isinstance(args[1], LazyWeight):
            return self.change(result.flatten(0, -2)).view_as(result)
        return result
