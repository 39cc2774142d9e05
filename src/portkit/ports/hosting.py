"""`portkit host` and `portkit fetch`: a GGUF on the hub, pinned by commit and hash."""

import re
from pathlib import Path

import tomlkit

from portkit.checkpoint import hub
from portkit.checkpoint.card import card_text
from portkit.checkpoint.listing import fresh_listing
from portkit.conversion.destination import destination, prepare_folder
from portkit.conversion.manifest import SUFFIX, Manifest
from portkit.errors import ConversionError, InputError, some
from portkit.events import Reporter
from portkit.intake.options import Options
from portkit.intake.port import Hosted, Port
from portkit.ports.lock import Lock, read_lock, recipe_block
from portkit.ports.locking import convert_locked
from portkit.system.machine import file_sha256
from portkit.system.text import read_text
from portkit.system.workspace import publish, workspace, write_atomically


def host(port: Port, repo: str, revision: str | None, file: str | None, sha256: str | None) -> Hosted:
    """Record the locked build, or with `sha256` any other, once the hub confirms the hash."""
    if sha256 and not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise InputError(f"--sha256 is {sha256!r}, but must be all 64 hex digits.")
    if not sha256 and not port.lock_path.exists():
        raise InputError(f"{port.name} is not locked. Lock it first, or give --sha256 to record someone else's build.")
    locked = read_lock(port).output if port.lock_path.exists() else None
    wanted = sha256.lower() if sha256 else read_lock(port).output.sha256
    commit, names, _ = fresh_listing(repo, revision)
    models = [name for name in names if name.endswith(".gguf")]
    file = file or (models[0] if len(models) == 1 else locked.file if locked else None)
    if file is None or file not in names:
        raise InputError(
            f"{repo} has no {file or 'single GGUF'} at {commit}. Choose with --file: {some(models, 8) or 'none'}."
        )
    if (actual := hub.stated_sha256(repo, commit, file)) != wanted:
        raise ConversionError(
            f"{file} in {repo} has the sha256 {actual}, not {wanted}. Upload the locked file with --upload, "
            "or record this one as someone else's build with --sha256."
        )
    ours = locked is not None and wanted == locked.sha256
    entry = Hosted(repo=repo, revision=commit, file=file, sha256=wanted, built_by="portkit" if ours else "others")
    document = tomlkit.parse(read_text(port.folder / "port.toml"))
    entries = tomlkit.aot()
    for each in (*port.settings.hosted, entry):
        if each is entry or (each.repo, each.file) != (repo, file):
            entries.append(tomlkit.item(each.model_dump()))
    document["hosted"] = entries
    write_atomically(port.folder / "port.toml", tomlkit.dumps(document))
    return entry


def upload(
    port: Port, repo: str, branch: str | None, file: str | None, gguf: Path | None, reporter: Reporter
) -> tuple[str, str]:
    """Upload the locked file, its manifest and a model card in one commit. Returns the commit and the file's name."""
    from huggingface_hub import CommitOperationAdd, HfApi

    lock = read_lock(port)
    file = file or lock.output.file
    with workspace() as scratch:
        gguf = gguf or convert_locked(port, lock, None, Options(), scratch, reporter).path
        manifest = gguf.with_name(gguf.name + SUFFIX)
        if not gguf.is_file() or file_sha256(gguf) != lock.output.sha256:
            raise ConversionError(f"{gguf.name} is not the file that {port.name} locked. `portkit reproduce` says why.")
        Manifest.read(manifest)
        contents: dict[str, Path | bytes] = {
            file: gguf,
            file + SUFFIX: manifest,
            "README.md": _card(port, lock).encode(),
        }
        reporter.step(f"Uploading to {repo}")
        with hub.explained(repo, branch, writing=True):
            HfApi().create_repo(repo, exist_ok=True)
            operations = [CommitOperationAdd(name, content) for name, content in contents.items()]
            done = HfApi().create_commit(repo, operations, commit_message=f"Add {file}", revision=branch)
    return done.oid, file


def _card(port: Port, lock: Lock) -> str:
    source = port.settings.source
    fields = {"tags": ["gguf", "portkit"], "library_name": "gguf"}
    origin = "local files"
    if source:
        fields |= {"base_model": [source.repo]}
        origin = (
            f"`{source.repo}` at revision `{source.revision}`, whose licence ({source.license or 'unstated'}) applies"
        )
    body = f"\n# {port.name}\n\nConverted by portkit from {origin}.\n\n{recipe_block(lock)}"
    return card_text(fields, body)


def fetch(port: Port, outfile: str | None, reporter: Reporter) -> tuple[Path, Hosted]:
    """Download the port's own hosted build if it has one, and otherwise the last one recorded."""
    if not port.settings.hosted:
        raise InputError(f"{port.name} has no hosted file. Record one with `portkit host`, or convert it yourself.")
    entry = max(reversed(port.settings.hosted), key=lambda each: each.built_by == "portkit")
    if entry.built_by == "others":
        reporter.warn(f"This is someone else's build. Check it with `portkit verify FILE --port {port.name}`.")
    target = destination(outfile, Path(entry.file).name)
    if target.is_file() and file_sha256(target) == entry.sha256:
        return target, entry
    prepare_folder(target.parent)
    with workspace(target.parent) as folder:
        reporter.step(f"Downloading {entry.file}")
        hub.download(entry.repo, entry.revision, entry.file, folder / "download").rename(folder / "file")
        if (actual := file_sha256(folder / "file")) != entry.sha256:
            raise ConversionError(
                f"{entry.file} in {entry.repo} has the sha256 {actual}, and port.toml pins {entry.sha256}. "
                "It was discarded. Try again, and if it persists don't trust that file."
            )
        publish(folder, {"file": target.name})
    return target, entry
