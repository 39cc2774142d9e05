"""Implements `portkit upstream pin`: previews a llama.cpp commit's effect on patches and locks, and moves the pin."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import tomlkit

from portkit.atlas import generate, verdicts
from portkit.conversion.port import Port, builtin_ports
from portkit.errors import InputError, PortkitError
from portkit.events import Reporter
from portkit.options import Options
from portkit.patching.state import BROKEN, NEEDED, State
from portkit.ports.lock import read_lock
from portkit.ports.locking import convert_locked, differences
from portkit.system import worker
from portkit.system.worker import Worker
from portkit.system.workspace import workspace, write_atomically
from portkit.upstream import contents
from portkit.upstream.atlas import shipped_atlas
from portkit.upstream.sync import ensure_tree, sync
from portkit.upstream.tree import PIN_FILE, SUBMODULE, clone_root, git, pin

if TYPE_CHECKING:
    from portkit.wrappers import vendor
else:
    vendor = worker.module("portkit.wrappers.vendor")


@dataclass(frozen=True)
class Forecast:
    pin: str
    commit: str
    patches: dict[str, State]
    changed_functions: tuple[str, ...]
    locks: dict[str, str]

    @property
    def broken(self) -> list[str]:
        return [name for name, state in self.patches.items() if state.state == BROKEN]


def survey(commit: str, reporter: Reporter) -> tuple[dict[str, State], dict[str, str | None]]:
    tree = ensure_tree(commit, reporter)
    reporter.step(f"Trying the patches at {commit[:9]}")
    return Worker(tree).run(vendor.survey)


def forecast(commit: str, reporter: Reporter, try_locks: bool = True) -> Forecast:
    (_, before), (states, after) = survey(pin(), reporter), survey(commit, reporter)
    ports = [Port.read(folder) for folder in builtin_ports().values()]
    locks = {
        port.name: _try_lock_at(port, commit, reporter) if try_locks else "not tried"
        for port in ports
        if port.lock_path.exists()
    }
    return Forecast(pin(), commit, states, tuple(sorted(name for name in before if before[name] != after[name])), locks)


def _try_lock_at(port: Port, commit: str, reporter: Reporter) -> str:
    lock = read_lock(port)
    try:
        with workspace() as scratch:
            diffs = differences(lock, convert_locked(port, lock, Options(upstream=commit), scratch, reporter))
    except PortkitError as error:
        return f"not converted: {error}"
    return f"would change: {'; '.join(diffs[1:])}" if diffs else "unchanged"


def require_clone() -> None:
    if (root := clone_root()) is None or not (root / ".git").exists():
        raise InputError(
            "The pin moves only in a git clone of portkit. Use --upstream COMMIT for one run, or --dry-run."
        )


def move_pin(forecast: Forecast, reporter: Reporter) -> None:
    """Move the llama.cpp tree, the submodule's gitlink and the pin file to the new commit, or roll back on failure."""
    root, before = clone_root(), PIN_FILE.read_text()
    assert root
    document = tomlkit.parse(before)
    document["commit"] = forecast.commit
    document["patches"] = {name: state.state for name, state in forecast.patches.items() if state.state != NEEDED}
    write_atomically(PIN_FILE, tomlkit.dumps(document))
    try:
        document["files"] = contents.digest(sync(forecast.commit, reporter))
        write_atomically(PIN_FILE, tomlkit.dumps(document))
        git(root).update_index("--add", "--cacheinfo", f"160000,{forecast.commit},{SUBMODULE}")
    except BaseException:
        write_atomically(PIN_FILE, before)
        sync(forecast.pin, reporter)
        raise
    git(root).add("--", str(PIN_FILE))


def renew_atlas(reporter: Reporter) -> dict[str, str] | None:
    """Regenerate the atlas for the new pin, and return the verdicts that changed. A failure leaves the pin moved."""
    root, before = clone_root(), shipped_atlas()
    assert root
    worker.stop_idle()  # they have the old converter loaded
    try:
        after = generate.generate_atlas(reporter)
    except PortkitError as error:
        reporter.warn(f"The atlas is still the old pin's, and isn't used until `make atlas` has run. {error}")
        return None
    git(root).add("--", *map(str, generate.write_atlas(after, root)))
    return verdicts.changes(before, after)
