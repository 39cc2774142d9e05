"""Finds the patches, orders them, and selects those that apply to a checkpoint."""

import difflib
import graphlib
import importlib
import pkgutil
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path

from portkit.checkpoint import Checkpoint
from portkit.errors import InputError, first_line
from portkit.patching.patch import Patch

PACKAGE = "portkit.patches"


def wrapper_patches(wrapper: Path, name: str = "PATCHES") -> tuple[Patch, ...]:
    """Return a wrapper's PATCHES (which its model needs) or its optional SOMETIMES (which only some inputs need)."""
    try:
        patches = ({"SOMETIMES": ()} | runpy.run_path(str(wrapper), run_name="portkit_wrapper")).get(name)
    except Exception as error:
        raise InputError(f"{wrapper} can't be loaded: {type(error).__name__}: {first_line(error)}. Fix it.") from error
    if not isinstance(patches, (tuple, list)) or not all(isinstance(patch, Patch) for patch in patches):
        raise InputError(f"{wrapper} must define {name}, a tuple of Patch values.")
    return tuple(patches)


def all_patches(wrapper: Path | None = None) -> dict[str, Patch]:
    """Return the built-in patches sorted by name, followed by the wrapper's own in the order that it lists them."""
    modules = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    patches = {name: importlib.import_module(f"{PACKAGE}.{name}").PATCH for name in sorted(m.name for m in modules)}
    own: dict[str, Patch] = {}
    for patch in (*wrapper_patches(wrapper), *wrapper_patches(wrapper, "SOMETIMES")) if wrapper else ():
        if (patches | own).get(patch.name, patch) is not patch:
            raise InputError(f"{wrapper}: two patches are named {patch.name}. Give yours another with name=.")
        own[patch.name] = patch
    nesting_order(patches | own)  # refuses a wrong `after` before any work is done
    return patches | own


def nesting_order(patches: Mapping[str, Patch]) -> list[Patch]:
    """Return the patches from innermost to outermost. Where `after` leaves a choice, keep the given order."""
    for name, patch in patches.items():
        if unknown := [other for other in patch.follows if other not in patches]:
            close_matches = difflib.get_close_matches(str(unknown[0]), patches, 1)
            advice = (
                f"Did you mean {close_matches[0]}?" if close_matches else "Add it to PATCHES, or take it out of after=."
            )
            raise InputError(f"The patch {name} comes after {unknown[0]}, and there is no such patch. {advice}")
    sorter = graphlib.TopologicalSorter({name: patch.follows for name, patch in patches.items()})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " after ".join(reversed(error.args[1]))
        raise InputError(f"Patches come after each other in a circle: {cycle}. Take one out of after=.") from error
    order: list[Patch] = []
    ready: set[str] = set()
    while ready := ready | set(sorter.get_ready()):
        first = next(name for name in patches if name in ready)
        ready.remove(first)
        sorter.done(first)
        order.append(patches[first])
    return order


def check_names(names: Iterable[str], patches: dict[str, Patch]) -> None:
    for name in names:
        if name not in patches:
            close_matches = difflib.get_close_matches(name, patches, 1)
            hint = f"Did you mean {close_matches[0]}? " if close_matches else ""
            raise InputError(f"There is no patch named {name}. {hint}`portkit patches` lists them.")


def select(patches: dict[str, Patch], checkpoint: Checkpoint, without: Iterable[str] = ()) -> list[Patch]:
    return [patch for name, patch in patches.items() if name not in without and patch.applies(checkpoint)]
