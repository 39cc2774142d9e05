"""Defines the commands `patches`, and `upstream status`, `sync`, `build` and `pin`."""

import sys
from typing import Annotated

import typer

from portkit.cli.atlas import print_changes
from portkit.cli.console import echo, print_json, print_rows, reporting
from portkit.cli.flags import Json, Verbose
from portkit.errors import ConversionError
from portkit.patching.registry import all_patches
from portkit.ports import bump
from portkit.runtime import build as building
from portkit.upstream import sync as syncing
from portkit.upstream import tree

Commit = Annotated[
    str | None, typer.Option("--upstream", metavar="COMMIT", help="Another llama.cpp commit than the pinned one.")
]
CommitArgument = Annotated[str | None, typer.Argument(metavar="[COMMIT]", help="[default: the pin]")]

LEGEND = """
Status with llama.cpp: pending (not yet sent), submitted, backport (of a later fix) or ours (not meant for it).
A patch that is needed applies by itself wherever a checkpoint shows its defect."""


def patches(upstream: Commit = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """List the patches, and each one's state at the pinned llama.cpp commit."""
    commit, known = tree.full_commit(upstream), all_patches()
    if commit == tree.pin():
        states = tree.recorded_states()
    else:
        with reporting(verbose) as reporter:
            states = {name: state.state for name, state in bump.survey(commit, reporter)[0].items()}
    rows = [(name, patch.standing, states.get(name, "needed"), patch.defect) for name, patch in known.items()]
    if as_json:
        print_json([dict(zip(("name", "status", "state", "defect"), row, strict=True)) for row in rows])
    else:
        print_rows([("patch", "status", f"at {commit[:9]}", "defect"), *rows])
        echo(LEGEND, file=sys.stderr)


def status(upstream: Commit = None, as_json: Json = False, verbose: Verbose = False) -> None:
    """Show the pin, and where its tree and its runtime are."""
    info = tree.status(tree.full_commit(upstream))
    runtime = building.built_runtime(info.commit)
    if as_json:
        print_json(info, pin=tree.pin(), runtime=runtime and str(runtime))
    else:
        rows = [("pin", tree.pin()), *([("commit", info.commit)] if upstream else []), ("tree", str(info.path))]
        advice = info.problem or ("`portkit upstream sync` obtains it." if info.state == "missing" else "")
        rows += [("state", f"{info.state}. {advice}" if advice else info.state)]
        print_rows([*rows, ("runtime", str(runtime or "not built. `portkit upstream build` compiles it."))])
    if info.problem:
        raise typer.Exit(1)


def sync(
    commit: CommitArgument = None,
    upstream: Commit = None,
    remote: Annotated[str | None, typer.Option(metavar="URL", help="A mirror of llama.cpp's git repository.")] = None,
    verbose: Verbose = False,
) -> None:
    """Obtain llama.cpp. The first conversion does this by itself."""
    with reporting(verbose) as reporter:
        path = syncing.sync(tree.full_commit(commit or upstream), reporter, remote)
    echo(path)


def build(
    commit: CommitArgument = None,
    upstream: Commit = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Build for this device, such as CUDA0.")] = None,
    verbose: Verbose = False,
) -> None:
    """Compile the runtime and llama.cpp's tools. The first conversion compiles what it needs by itself."""
    with reporting(verbose) as reporter:
        path = building.build(chosen := tree.full_commit(commit or upstream), reporter)
        building.backend_for(device, chosen, reporter)
        for name in (building.PLANNER, *building.TOOLS, building.RPC_SERVER) if chosen == tree.pin() else ():
            building.add_program(path, name, reporter)
    echo(path)


def pin(
    commit: Annotated[str, typer.Argument(metavar="COMMIT")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only report.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Move the pin although a patch is broken.")] = False,
    skip_locks: Annotated[bool, typer.Option("--skip-locks", help="Don't convert the locked ports.")] = False,
    skip_atlas: Annotated[bool, typer.Option("--skip-atlas", help="Don't try each architecture again.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Report what another commit does to the patches and the locks, and move the pin to it."""
    if not dry_run:
        bump.require_clone()
    with reporting(verbose) as reporter:
        forecast = bump.forecast(tree.full_commit(commit), reporter, try_locks=not skip_locks)
    if as_json:
        print_json(forecast)
    else:
        echo(f"From {forecast.pin[:9]} to {forecast.commit[:9]}:\n")
        print_rows((name, state.state, state.reason) for name, state in forecast.patches.items())
        echo("\nHooked functions that changed:", ", ".join(forecast.changed_functions) or "none", end="\n\n")
        print_rows((f"lock {name}", outcome) for name, outcome in forecast.locks.items())
    if dry_run:
        return
    if forecast.broken and not force:
        raise ConversionError(
            f"The pin stays, because these are broken there: {', '.join(forecast.broken)}. Fix them, or use --force."
        )
    with reporting(verbose) as reporter:
        bump.move_pin(forecast, reporter)
        reporter.warn(
            f"The pin is now {forecast.commit}, and the change is staged. Run `portkit lock` on each locked port."
        )
        changes = None if skip_atlas or forecast.commit == forecast.pin else bump.renew_atlas(reporter)
    if changes is not None:
        print_changes(changes, sys.stderr if as_json else sys.stdout)
