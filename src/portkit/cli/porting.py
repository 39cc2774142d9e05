"""Defines the commands for ports: `list`, `new`, `lock`, `reproduce`, `host`, `fetch` and `claim`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from portkit.cli.console import NOTHING_WRITTEN, echo, print_json, print_rows, reporting
from portkit.cli.flags import Json, ReplaceCard, Verbose, with_flags
from portkit.cli.verifying import print_report
from portkit.conversion.port import Port, builtin_ports, open_port
from portkit.errors import InputError, format_size
from portkit.options import Options
from portkit.ports import claim as claims
from portkit.ports import hosting
from portkit.ports.lock import evidence
from portkit.ports.locking import lock_port, reproduce_port
from portkit.ports.new import new_port
from portkit.releases.repository import Destination
from portkit.system.processes import shell_join

PortName = Annotated[str, typer.Argument(metavar="PORT", help="A port's name or folder.")]


def list_ports(as_json: Json = False, verbose: Verbose = False) -> None:
    """List the ports, and how strong the evidence for each is."""
    ports = [
        {
            "name": port.name,
            "source": port.settings.source.repo if port.settings.source else None,
            "outtype": port.settings.outtype,
            "locked": port.lock_path.exists(),
            "evidence": evidence(port),
        }
        for port in map(Port.read, builtin_ports().values())
    ]
    if as_json:
        print_json(ports)
    else:
        rows = [[str(port[key] or "yours") for key in ("name", "source", "outtype", "evidence")] for port in ports]
        print_rows([["port", "source", "type", "evidence"], *rows])


@with_flags("revision", "subfolder", "architecture")
def new(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where the port goes. Its name is the port's name.")],
    source: Annotated[str, typer.Option("--source", metavar="SOURCE", help="The model's hub id or folder.")],
    outtype: Annotated[str, typer.Option(metavar="TYPE", help="The port's output type.")] = "q8_0",
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Start a port of your own, anywhere on disk."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        port = new_port(folder, Options(source=source, outtype=outtype, **options), reporter)
    echo(f"Started {port.name} in {port.folder}: port.toml, convert_wrapper.py and RECIPE.md.")
    given = ["--source", source, *["--subfolder", options["subfolder"]] * bool(options["subfolder"])]
    echo(f"Next: {shell_join('portkit', 'lock', port.folder, *given * (not port.settings.source))}")


@with_flags("source", "subfolder", "max_kl", "overwrite", "runtime", "trust_remote_code")
def lock(port: PortName, as_json: Json = False, verbose: Verbose = False, **options: Any) -> None:
    """Prove a port at f32 and at its own type, and record its lock and its oracle."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        opened = open_port(port)
        locked = lock_port(opened, Options(**options), reporter)
    if as_json:
        print_json(locked)
        return
    rows = [(each.outtype, each.figure or f"{each.summary} (threshold {each.max_kl:g})") for each in locked.measured]
    rows += [("output", f"{locked.output.file}, {format_size(locked.output.size)}"), ("sha256", locked.output.sha256)]
    print_rows([*rows, ("wrote", str(opened.lock_path)), ("", str(opened.oracle_path))])


@with_flags("source", "subfolder", "runtime", "upstream", "trust_remote_code")
def reproduce(port: PortName, as_json: Json = False, verbose: Verbose = False, **options: Any) -> None:
    """Convert again from the lock, and fail unless the result matches the hash and the oracle."""
    with reporting(verbose) as reporter:
        result = reproduce_port(open_port(port), Options(**options), reporter)
    if as_json:
        print_json(result, passed=result.passed)
    elif result.passed:
        print_report(result.report)
        by_quality = (
            f"{result.port} is reproduced in quality, and not in its hash. GPTQ's bytes depend on the machine: these "
            f"have the sha256 {result.sha256}, are proven against the source, and have the locked size and KL."
        )
        echo(f"{result.port} is reproduced: sha256 {result.sha256}" if result.checked == "hash" else by_quality)
    else:
        echo("\n- ".join([f"{result.port} is NOT reproduced:", *result.differences]))
    if not result.passed:
        raise typer.Exit(1)


@with_flags("overwrite")
def host(
    port: PortName,
    repo: Annotated[str, typer.Option("--repo", metavar="HUB_ID", help="The repository that holds the GGUF.")],
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A branch, tag or commit. [default: main]")
    ] = None,
    file: Annotated[
        str | None, typer.Option(metavar="NAME", help="The file's name there. [default: the lock's]")
    ] = None,
    sha256: Annotated[
        str | None, typer.Option(metavar="HASH", help="Record someone else's build, with this hash.")
    ] = None,
    upload: Annotated[
        bool, typer.Option("--upload", help="First upload the file, its manifest and a model card.")
    ] = False,
    gguf: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file to upload. [default: convert it again]")
    ] = None,
    public: Annotated[
        bool | None, typer.Option("--public/--private", help="A new repository's visibility. [default: private]")
    ] = None,
    replace_card: ReplaceCard = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Pin a hosted GGUF by commit and hash."""
    if (gguf and not upload) or (sha256 and upload):
        raise InputError("--gguf goes with --upload, and --sha256 without it.")
    with reporting(verbose) as reporter:
        opened = open_port(port)
        if upload:
            to = Destination(repo, revision, public, replace_card, options["overwrite"])
            entry = hosting.upload(opened, to, file, gguf, reporter)
        else:
            entry = hosting.host(opened, repo, revision, file, sha256)
    if as_json:
        print_json(entry)
    else:
        print_rows([*entry.model_dump(exclude={"shards"}).items(), ("recorded in", str(opened.folder / "port.toml"))])


@with_flags("outfile", "overwrite")
def fetch(port: PortName, as_json: Json = False, verbose: Verbose = False, **options: Any) -> None:
    """Download a port's hosted GGUF, and check its hash."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        path, entry = hosting.fetch(open_port(port), options["outfile"], options["overwrite"], reporter)
    if as_json:
        print_json(entry, path=str(path))
    else:
        print_rows([("wrote", str(path)), ("sha256", entry.sha256)])


def claim(
    port: PortName,
    benchmark_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The leaderboard's config, which must list the port.")
    ] = None,
    identities: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The leaderboard's identities. [default: from that config's checkout]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
    verbose: Verbose = False,
) -> None:
    """Print the leaderboard's claim JSON."""
    with reporting(verbose) as reporter:
        document = claims.claim(open_port(port), benchmark_config, reporter, identities)
    print_json(document)
