"""Tells whether a patch is needed, fixed upstream or broken at the loaded commit, and installs the needed ones."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from portkit.errors import ConversionError, first_line
from portkit.patching.hooks import Hook, hooked, signature_mismatch
from portkit.patching.patch import Patch
from portkit.patching.registry import all_patches, nesting_order
from portkit.patching.session import Session, Upstream, active
from portkit.upstream.tree import location, pin, recorded_states

NEEDED, FIXED, BROKEN = "needed", "fixed upstream", "broken"


@dataclass(frozen=True)
class State:
    state: str
    reason: str = ""


def _locate(upstream: Upstream, target: str) -> tuple[Any, str]:
    path, _, attribute = target.rpartition(".")
    owner = upstream[path]
    getattr(owner, attribute)
    return owner, attribute


def state_of(patch: Patch, upstream: Upstream) -> State:
    failure = None
    try:
        if patch.fixed:
            with upstream.undisturbed():
                if patch.fixed(upstream):
                    return State(FIXED)
    except Exception as error:
        failure = f"its trial of upstream's code failed with {type(error).__name__}: {first_line(error)}"
    for target, hook in patch.hooks.items():
        try:
            mismatch = signature_mismatch(*_locate(upstream, target), hook)
        except (ImportError, AttributeError):
            mismatch = "is gone"
        if mismatch:
            return State(BROKEN, f"its target {target} {mismatch}")
    return State(BROKEN, failure) if failure else State(NEEDED)


def _recorded_or_tested_state(patch: Patch, upstream: Upstream, recorded: Mapping[str, str]) -> State:
    if recorded.get(patch.name) == FIXED:
        return State(FIXED)
    # The targets are still checked, because some belong to the installed libraries.
    return state_of(replace(patch, fixed=None) if recorded.get(patch.name) == NEEDED else patch, upstream)


def fingerprint(upstream: Upstream, target: str) -> str | None:
    """Return a hash of a hooked function's source, or None if the source can't be found."""
    try:
        return hashlib.sha256(inspect.getsource(getattr(*_locate(upstream, target))).encode()).hexdigest()
    except (ImportError, AttributeError, OSError, TypeError):
        return None


@contextmanager
def installed(patches: Iterable[Patch], session: Session, known: Mapping[str, Patch] | None = None) -> Iterator[None]:
    """Install the hooks of those `patches` that are still needed, inside a `with` block.

    All the `known` patches are sorted, so that `after` also holds through a patch that isn't installed.
    """

    def call_and_count(name: str, hook: Hook, *args: Any, **kwargs: Any) -> Any:
        session.calls[name] += 1
        session.running.append(name)
        try:
            return hook(*args, **kwargs)
        finally:
            session.running.pop()

    given = {patch.name: patch for patch in patches}
    chosen = [patch for patch in nesting_order({**(known or all_patches()), **given}) if patch.name in given]
    at_the_pin = session.upstream.root == location(pin())
    recorded = dict.fromkeys(all_patches(), NEEDED) | recorded_states() if at_the_pin else {}
    # Find every state first, so that no installed hook can affect a patch's `fixed`.
    states = [(patch, _recorded_or_tested_state(patch, session.upstream, recorded)) for patch in chosen]
    with ExitStack() as stack:
        active.append(session)
        stack.callback(active.pop)
        for patch, state in states:
            if state.state == BROKEN:
                raise ConversionError(
                    f"The patch {patch.name} is broken at this llama.cpp commit: {state.reason}. "
                    f"Use the pinned commit, fix the patch, or go on with --without {patch.name}."
                )
            for target, hook in patch.hooks.items() if state.state == NEEDED else ():
                stack.enter_context(
                    hooked(*_locate(session.upstream, target), partial(call_and_count, patch.name, hook))
                )
        yield
