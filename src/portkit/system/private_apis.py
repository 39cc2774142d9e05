"""Wraps every use of a private name of Ray, peft or transformers.

pyproject.toml has an upper bound on each of the three, and tests/system/test_private_apis.py fails when a name goes.
The libraries are imported inside the functions, so importing this module loads none of them.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or a class for the duration of the block."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)


@contextmanager
def ray_without_dashboard() -> Iterator[None]:
    """Keep a Ray cluster that starts in the block on loopback, and keep its dashboard's process from starting.

    Even with the dashboard and the usage reports off, that process asks the clouds' metadata addresses where it runs.
    """
    node, constants = (importlib.import_module(f"ray._private.{name}") for name in ("node", "ray_constants"))
    _ = node.Node.start_api_server, constants.ENABLE_RAY_CLUSTER  # if either is gone, fail before anything starts
    with (
        replaced(node.Node, "start_api_server", lambda *_, **__: None),
        replaced(constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


@contextmanager
def peft_pattern_lookup(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the function with which peft finds a module's key in rank_pattern by `wrap(function)`."""
    model = importlib.import_module("peft.tuners.lora.model")
    with replaced(model, "get_pattern_key", wrap(model.get_pattern_key)):
        yield


def peft_stack_has_inputs_first(wrapper: Any) -> bool:
    """Return whether peft's ParamWrapper takes its experts for (experts, inputs, outputs). 0.18 always does."""
    return not getattr(wrapper, "_did_swap_in_out_features", False)


def model_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """Build a transformers model with fresh weights. Only the Auto classes have a public `from_config`."""
    return model_class._from_config(config, **options)
