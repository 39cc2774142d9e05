"""Keeps a checkpoint's own Python from running, at the one place where transformers fetches and loads it.

Some of upstream's converters pass `trust_remote_code=True` whatever the user said, and a checkpoint has many ways to
name its code, so neither the callers nor the files can be relied on.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from portkit.errors import InputError

LOADERS = ("get_cached_module_file", "get_class_in_module")
OPTIONAL = "custom_generate/generate.py"  # transformers 4 looks for it on every load, and does without
allowed = False  # set for each job


class Untrusted(InputError):
    """transformers was about to load code that doesn't ship with it."""


def _guarded(load: Callable[..., Any]) -> Callable[..., Any]:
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
    home = importlib.import_module("transformers.dynamic_module_utils")
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("transformers.")]
    for name in LOADERS:
        load = getattr(home, name)
        guarded = _guarded(load)
        for names in modules:  # some have imported it by name
            if names.get(name) is load:
                names[name] = guarded
