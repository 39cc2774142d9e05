"""Compares a wrapper's list of patches with those that fired, since the wrapper is what a reviewer reads."""

from collections.abc import Collection
from pathlib import Path

from portkit.checks import Findings
from portkit.patching.patch import Ours
from portkit.patching.registry import all_patches, wrapper_patches


def check_wrapper_patches(wrapper: Path, fired: Collection[str], without: Collection[str], findings: Findings) -> None:
    listed = [patch.name for patch in wrapper_patches(wrapper)]
    exempt = [*without, *(patch.name for patch in wrapper_patches(wrapper, "SOMETIMES"))]
    known, name = all_patches(wrapper), f"{wrapper.parent.name}/{wrapper.name}"
    if unused := [patch for patch in listed if patch not in (*fired, *exempt)]:
        findings.warn(
            f"{name} lists {', '.join(unused)} in PATCHES, which changed nothing here. "
            "Remove it, or move it to SOMETIMES if other checkpoints or commits need it."
        )
    upstream_fixes = (patch for patch in fired if not isinstance(known[patch].status, Ours))
    if unlisted := [patch for patch in upstream_fixes if patch not in (*listed, *exempt)]:
        findings.warn(
            f"{', '.join(unlisted)} also fixed this checkpoint, and {name} doesn't say so. Add it to PATCHES."
        )
