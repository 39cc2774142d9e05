"""Defines the command `release`, and prints its plan and its results."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import portkit
from portkit.cli import console
from portkit.cli.console import echo, print_json, print_rows, reporting
from portkit.cli.flags import Json, ReplaceCard, Verbose, with_flags
from portkit.cli.verifying import UNPROVEN
from portkit.errors import InputError, format_size
from portkit.releases import api
from portkit.releases.plan import DEFAULT_TYPES, LARGEST_FILE, ReleasePlan, label
from portkit.releases.record import CARD


@with_flags(portkit.release)
def release(
    targets: Annotated[
        list[str], typer.Argument(metavar="TARGET...", help="Ports, checkpoints or adapters: folders or hub ids.")
    ],
    outdir: Annotated[
        Path, typer.Option("--outdir", "-o", metavar="DIR", help="With several targets, each gets a folder in it.")
    ],
    types: Annotated[str, typer.Option(metavar="A,B", help="Output types, and sizes as for --fit.")] = ",".join(
        DEFAULT_TYPES
    ),
    calibrate: Annotated[
        bool,
        typer.Option(" /--no-calibration", help="Use an imatrix only in the types that need one.", show_default=False),
    ] = True,
    upload: Annotated[
        str | None, typer.Option(metavar="REPO", help="Send it to the hub. {name} is a target's name.")
    ] = None,
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="The branch to upload to. [default: main]")] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="The same as --source-revision. It is refused with --upload.")
    ] = None,
    source_revision: Annotated[
        str | None, typer.Option(metavar="REV", help="The source's branch, tag or commit.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Create the repository as a public one.")] = False,
    replace_card: ReplaceCard = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster, or on a new `local` one.")
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="HUB_ID", help="The card's base model, if the source is a folder.")
    ] = None,
    split_max_size: Annotated[str, typer.Option(metavar="SIZE", help="The maximum size of a file.")] = LARGEST_FILE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Convert a model to several types, verify them, write a model card, and upload them."""
    if upload and revision:
        raise InputError(
            "With --upload, --revision is ambiguous. Give --source-revision for the source's revision, "
            "or --branch for the branch to upload to."
        )
    with reporting(verbose) as reporter:
        results = portkit.release(
            *targets,
            outdir=outdir,
            types=types,
            calibrate=calibrate,
            revision=source_revision or revision,
            base_model=base_model,
            split_max_size=split_max_size,
            upload=upload,
            branch=branch,
            public=public,
            replace_card=replace_card,
            ray=ray,
            dry_run=dry_run,
            on_plan=partial(_print_plan, as_json, dry_run, upload),
            reporter=reporter,
            **options,
        )
    if as_json and not dry_run:
        print_json({"releases": results}, passed=not any(each.failed for each in results))
    for result in results:
        if not as_json:
            _print_result(result)
        for outtype, reason in result.failed.items():
            console.error(f"{label(outtype)} in {result.folder} failed. {reason}")
    if any(each.failed for each in results):
        raise typer.Exit(1)


def _print_plan(as_json: bool, dry_run: bool, upload: str | None, plans: Sequence[ReleasePlan]) -> None:
    if as_json and dry_run:
        print_json(
            {
                "plans": [
                    {"folder": plan.folder, "steps": plan.steps, "files": plan.files, "disk": plan.disk}
                    for plan in plans
                ]
            }
        )
        return
    file = sys.stderr if as_json else sys.stdout
    for plan in plans:
        echo(f"From {plan.target.label}, into {plan.folder}:", file=file)
        print_rows(
            (
                (f"  {each.file}", f"about {format_size(each.size)}", "kept, if current" * each.exists)
                for each in plan.steps
            ),
            file,
        )
        others = [name for name in plan.files if all(name != step.file for step in plan.steps)]
        echo(f"With them: {', '.join(others)}.", file=file)
        if upload:
            echo(f"These files, and no others, are uploaded to {upload.replace('{name}', plan.name)}.", file=file)
    echo(f"It needs about {format_size(sum(plan.disk for plan in plans))} of free disk in --outdir.", file=file)
    echo("Nothing was written or uploaded, because of --dry-run." if dry_run else "", file=file)


def _print_result(result: api.Released) -> None:
    if not result.record or not (files := result.record.files):
        return
    rows = [("file", "size", files[0].measure.lower().replace("kl", "KL"), "top-1", "")]
    for each in (*files, *filter(None, [result.record.projector])):
        name = each.outputs[0].file + f" and {len(each.outputs) - 1} more" * bool(each.outputs[1:])
        loss, top = "" if each.loss is None else f"{each.loss:.3g}", each.top1_agreement
        rows.append(
            (
                name,
                format_size(each.size),
                loss,
                "" if top is None else f"{top:.1%}",
                "made" if each.type in result.made else "kept",
            )
        )
    print_rows(rows)
    echo()
    print_rows(
        [
            ("card", str(result.folder / CARD)),
            *[("uploaded", f"{result.repo} at {result.commit}")] * bool(result.commit),
        ]
    )
    if not result.record.is_proven:
        echo(f"\n{UNPROVEN}")
