"""Implements `portkit host` and `portkit fetch`, which upload, pin and download a port's GGUF on the hub."""

import re
from pathlib import Path

import tomlkit

from portkit.checkpoint.hub import client as hub
from portkit.checkpoint.hub.listing import fresh_listing
from portkit.checkpoint.model_files import is_model_file
from portkit.checkpoint.privacy import public_arguments, public_message
from portkit.checks import Check
from portkit.conversion.destination import destination, prepare_folder
from portkit.conversion.manifest import SUFFIX, Manifest, OutputFile
from portkit.conversion.naming import licence_fields
from portkit.conversion.port import Hosted, Port
from portkit.conversion.replacing import Folder, cannot_replace_error
from portkit.errors import ConversionError, InputError, list_some
from portkit.events import Reporter
from portkit.gguf_file.diff import metadata_hashes, tensor_hashes
from portkit.gguf_file.header import shard_names, shards, whole_name
from portkit.gguf_file.model import GgufModel
from portkit.options import Options
from portkit.ports.lock import Lock, read_lock, recipe_block
from portkit.ports.locking import convert_locked
from portkit.quantization.budget import Size
from portkit.releases import card
from portkit.releases.descriptions import TextRule
from portkit.releases.markdown import plain
from portkit.releases.plan import LARGEST_FILE
from portkit.releases.record import CARD
from portkit.releases.repository import Destination
from portkit.system.machine import file_sha256
from portkit.system.text import read_text
from portkit.system.workspace import move_into_place, workspace, write_atomically


def host(port: Port, repo: str, revision: str | None, file: str | None, sha256: str | None) -> Hosted:
    """Record a hosted GGUF in port.toml if the hub confirms its hash: the locked one, or `sha256` for another build."""
    if sha256 and not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise InputError(f"--sha256 is {sha256!r}, but must be all 64 hex digits.")
    if not sha256 and not port.lock_path.exists():
        raise InputError(f"{port.name} is not locked. Lock it first, or give --sha256 to record someone else's build.")
    locked = read_lock(port).output if port.lock_path.exists() else None
    expected = sha256.lower() if sha256 else read_lock(port).output.sha256
    commit, names, _ = fresh_listing(repo, revision)
    models = [name for name in names if name.endswith(".gguf")]
    file = file or (models[0] if len(models) == 1 else locked.file if locked else None)
    if file is None or file not in names:
        raise InputError(
            f"{repo} has no {file or 'single GGUF'} at {commit}. Choose with --file: {list_some(models, 8) or 'none'}."
        )
    if (actual := hub.stated_sha256(repo, commit, file)) != expected:
        raise ConversionError(
            f"{file} in {repo} has the sha256 {actual}, not {expected}. Upload the locked file with --upload, "
            "or record this one as someone else's build with --sha256."
        )
    is_ours = locked is not None and expected == locked.sha256
    entry = Hosted(repo=repo, revision=commit, file=file, sha256=expected, built_by="portkit" if is_ours else "others")
    return _record(port, entry)


def _record(port: Port, entry: Hosted) -> Hosted:
    document = tomlkit.parse(read_text(port.folder / "port.toml"))
    entries = tomlkit.aot()
    for each in (*port.settings.hosted, entry):
        if each is entry or (each.repo, each.file) != (entry.repo, entry.file):
            entries.append(tomlkit.item(each.model_dump(exclude_defaults=True)))
    document["hosted"] = entries
    write_atomically(port.folder / "port.toml", tomlkit.dumps(document))
    return entry


def upload(port: Port, to: Destination, file: str | None, gguf: Path | None, reporter: Reporter) -> Hosted:
    """Upload the locked model, its manifest and a model card, and record the upload in port.toml."""
    lock, limit = read_lock(port), Size.parse(LARGEST_FILE).in_bytes(0)
    readme, file = _card(port, lock), file or lock.output.file
    repository = to.open([readme], reporter)
    if lock.output.size <= limit and not gguf:
        repository.require_replaceable(file, {file: lock.output.sha256}, lambda: [lock.source])
    with workspace() as scratch:
        split = Options(upstream_args=(f"--split-max-size={limit}",) * (lock.output.size > limit))
        gguf = gguf or convert_locked(port, lock, split, scratch, reporter).path
        if not _matches_lock(paths := shards(gguf), lock):
            raise ConversionError(f"{gguf.name} is not the file that {port.name} locked. `portkit reproduce` says why.")
        files = dict(zip(shard_names(file, len(paths)), paths, strict=True))
        manifest = _public_manifest(Manifest.read(gguf.with_name(whole_name(gguf.name) + SUFFIX)), files)
        manifest.write(scratch / "manifest")
        reporter.step(f"Sending {', '.join([*files, file + SUFFIX, CARD])}")
        repository.send_output(file, files, scratch / "manifest", lambda: [manifest.source])
    rule = TextRule(repository, None, to.overwrite, to.replace_card)
    repository.send_texts(*rule.changes({CARD: readme.encode()}, reporter))
    first, *others = manifest.outputs
    place = {"repo": repository.repo, "revision": repository.head.commit, "file": first.file}
    return _record(port, Hosted(**place, sha256=first.sha256, built_by="portkit", shards=[o.sha256 for o in others]))


def _public_manifest(manifest: Manifest, files: dict[str, Path]) -> Manifest:
    """Return the manifest with the hub's file names, and without private details that an older portkit recorded."""
    source = manifest.source.files if manifest.format > 2 else filter(is_model_file, manifest.source.files)
    return manifest.model_copy(
        update={
            "source": manifest.source.model_copy(update={"files": {n: manifest.source.files[n] for n in source}}),
            "outputs": [OutputFile.of(path, name) for name, path in files.items()],
            "upstream_args": public_arguments(manifest.upstream_args),
            "checks": {
                name: Check(name, each.status, detail=public_message(each.reason, ()))
                for name, each in manifest.checks.items()
            },
        }
    )


def _matches_lock(paths: list[Path], lock: Lock) -> bool:
    """Return whether the files match the lock. Shards have other bytes, so their tensors and metadata are compared."""
    if not paths[1:] or not all(path.is_file() for path in paths):
        return not paths[1:] and paths[0].is_file() and file_sha256(paths[0]) == lock.output.sha256
    keys = metadata_hashes(model := GgufModel.read(paths[0]))
    metadata = {key: value for key, value in keys.items() if not key.startswith("split.")}
    return metadata == lock.metadata and tensor_hashes(model) == lock.tensors


def _card(port: Port, lock: Lock) -> str:
    own, origin, fields = port.settings.source, "local files", {}
    source = own if own and own.repo == lock.source.repo else None  # it may have been locked with --source
    if source:
        licence = plain(source.license or "unstated")
        origin = f"{plain(source.repo)} at revision `{source.revision}`, whose licence ({licence}) applies"
        fields = licence_fields(source.license)
    body = f"# {plain(port.name)}\n\nConverted by portkit from {origin}.\n\n{recipe_block(lock)}"
    return card.model_card(source.repo if source else None, fields, body)


def fetch(port: Port, outfile: str | None, overwrite: bool, reporter: Reporter) -> tuple[Path, Hosted]:
    """Download the port's own hosted build if it has one, and otherwise the last one recorded."""
    if not port.settings.hosted:
        raise InputError(f"{port.name} has no hosted file. Record one with `portkit host`, or convert it yourself.")
    entry = max(reversed(port.settings.hosted), key=lambda each: each.built_by == "portkit")
    if entry.built_by == "others":
        reporter.warn(f"This is someone else's build. Check it with `portkit verify FILE --port {port.name}`.")
    target = destination(outfile, Path(entry.file).name)
    names = shard_names(whole_name(entry.file), 1 + len(entry.shards)) if entry.shards else [entry.file]
    paths = (
        [target.with_name(name) for name in shard_names(whole_name(target.name), len(names))]
        if entry.shards
        else [target]
    )
    wanted = zip(names, paths, [entry.sha256, *entry.shards], strict=True)
    missing = [
        (name, path, sha256) for name, path, sha256 in wanted if not path.is_file() or file_sha256(path) != sha256
    ]
    if not missing:
        return paths[0], entry
    known = {digest for each in port.settings.hosted for digest in (each.sha256, *each.shards)}
    for _, path, _ in missing:
        named_by_user = outfile is not None and path.name == Path(outfile).name
        if path.exists() and not (overwrite or named_by_user) and Folder(path.parent).sha256(path.name) not in known:
            raise cannot_replace_error(
                Folder(path.parent), path.name, f"it is none of the files that {port.name} hosts"
            )
    prepare_folder(target.parent)
    with workspace(target.parent) as folder:
        for number, (name, _, sha256) in enumerate(missing):
            reporter.step(f"Downloading {name}")
            hub.download(entry.repo, entry.revision, name, folder / "download").rename(folder / str(number))
            if (actual := file_sha256(folder / str(number))) != sha256:
                raise ConversionError(
                    f"{name} in {entry.repo} has the sha256 {actual}, and port.toml pins {sha256}. "
                    "It was discarded. Try again, and if it persists don't trust that file."
                )
        move_into_place(folder, {str(number): path.name for number, (_, path, _) in enumerate(missing)})
    return paths[0], entry
