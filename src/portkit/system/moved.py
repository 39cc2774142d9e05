"""Keeps old import paths working for users' patches that began as copies of the built-in ones."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "portkit.checks": "portkit.checkpoint",
    "portkit.checks.adapter": "portkit.checkpoint.adapter",
    "portkit.checks.adapter_fit": "portkit.reference.adapter_fit",
    "portkit.modeling": "portkit.reference.modeling",
}


class _Moved(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(importlib.import_module(MOVED[module.__name__]))
        vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


sys.meta_path.append(_Moved())
