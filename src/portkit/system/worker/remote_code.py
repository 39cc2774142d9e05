"""Blocks a checkpoint's own Python (remote code), at the one place where transformers fetches and loads it.

Some of upstream's converters pass `trust_remote_code=True` whatever the user said, and a checkpoint has many ways to
name its code, so neither the callers nor the files can be relied on.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from portkit.errors import InputError

LOADERS = ("get_cached_module_file", "get_class_in_module")
OPTIONAL = "custom_generate/generate.py"  # transformers 4 looks for it on every load, and works without it
allowed = False  # set for each job


class Untrusted(InputError):
    """transformers was about to load code that doesn't ship with it."""


def _with_guard(load: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not allowed and kwargs.get("module_file") == OPTIONAL:
            raise FileNotFoundError(OPTIONAL)
        if not allowed:
            raise Untrusted(
                "This checkpoint needs its own Python to run. Read that code, and if you trust it, give "
                "--trust-remote-code."
            )
        return load(*args, **kwargs)

    return guarded


def guard() -> None:
    loader_module = importlib.import_module("transformers.dynamic_module_utils")
    namespaces = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("transformers.")]
    for name in LOADERS:
        load = getattr(loader_module, name)
        guarded = _with_guard(load)
        for namespace in namespaces:  # some have imported it by name
            if namespace.get(name) is load:
                namespace[name] = guarded
