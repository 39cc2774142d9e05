"""Finds the patches, and selects those whose evidence is in a checkpoint."""

import difflib
import importlib
import pkgutil
import runpy
from collections.abc import Iterable
from pathlib import Path

from portkit.checkpoint import Checkpoint
from portkit.errors import InputError, first_line
from portkit.patching.patch import Patch

PACKAGE = "portkit.patches"


def wrapper_patches(wrapper: Path, name: str = "PATCHES") -> tuple[Patch, ...]:
    """PATCHES are those that its model needs. SOMETIMES is optional, and holds those that only some inputs need."""
    try:
        patches = ({"SOMETIMES": ()} | runpy.run_path(str(wrapper), run_name="portkit_wrapper")).get(name)
    except Exception as error:
        raise InputError(f"{wrapper} can't be loaded: {type(error).__name__}: {first_line(error)}. Mend it.") from error
    if not isinstance(patches, (tuple, list)) or not all(isinstance(patch, Patch) for patch in patches):
        raise InputError(f"{wrapper} must define {name}, a tuple of Patch values.")
    return tuple(patches)


def all_patches(wrapper: Path | None = None) -> dict[str, Patch]:
    """By name. Hooks on one target nest in this order, the first innermost, and a wrapper's own come last."""
    modules = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    patches = {name: importlib.import_module(f"{PACKAGE}.{name}").PATCH for name in sorted(m.name for m in modules)}
    own: dict[str, Patch] = {}
    for patch in (*wrapper_patches(wrapper), *wrapper_patches(wrapper, "SOMETIMES")) if wrapper else ():
        if (patches | own).get(patch.name, patch) is not patch:
            raise InputError(f"{wrapper}: two patches are named {patch.name}. Give yours another with name=.")
        own[patch.name] = patch
    return patches | own


def check_names(names: Iterable[str], patches: dict[str, Patch]) -> None:
    for name in names:
        if name not in patches:
            near = difflib.get_close_matches(name, patches, 1)
            hint = f"Did you mean {near[0]}? " if near else ""
            raise InputError(f"There is no patch named {name}. {hint}`portkit patches` lists them.")


def select(patches: dict[str, Patch], checkpoint: Checkpoint, without: Iterable[str] = ()) -> list[Patch]:
    return [patch for name, patch in patches.items() if name not in without and patch.applies(checkpoint)]
