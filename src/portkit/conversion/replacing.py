"""Decides whether an existing file may be replaced, in a local folder or on the hub.

A file that the user named with --outfile may be replaced. A name that portkit derived may be replaced only if portkit
wrote the file and it is unchanged, which the manifest beside it shows, and, outside a release, only if it came from the
same source. Anything else takes --overwrite.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from portkit.conversion.manifest import SUFFIX, ImatrixManifest, Manifest, Origin
from portkit.errors import InputError
from portkit.gguf_file.header import is_shard_of
from portkit.system.hashes import cached_sha256

NOT_OURS = "portkit didn't write it, or it has changed since"
OTHER_SOURCE = "it was made from another source"


class Store(Protocol):
    """A local folder, or one commit of a hub repository."""

    @property
    def names(self) -> Collection[str]: ...

    def label(self, name: str) -> str:
        """Return how a message names the file."""

    def path(self, name: str) -> Path:
        """Return the file on this machine, downloaded if need be."""

    def sha256(self, name: str) -> str | None: ...


@dataclass(frozen=True)
class Folder:
    folder: Path

    @property
    def names(self) -> set[str]:
        return {path.name for path in self.folder.iterdir()} if self.folder.is_dir() else set()

    def label(self, name: str) -> str:
        return str(self.folder / name)

    def path(self, name: str) -> Path:
        return self.folder / name

    def sha256(self, name: str) -> str | None:
        return cached_sha256(self.path(name)) if self.path(name).is_file() else None


def exists(store: Store, name: str) -> bool:
    """Return whether writing `name` would replace something. A file system may ignore case."""
    return store.path(name).exists() if isinstance(store, Folder) else name in store.names


def cannot_replace_error(store: Store, name: str, reason: str = NOT_OURS) -> InputError:
    return InputError(f"{store.label(name)} would be replaced, and {reason}. Move it away, or give --overwrite.")


def read_manifest(store: Store, whole: str) -> Manifest | ImatrixManifest | None:
    """Return the manifest of the output named `whole`, or None if there is none that portkit can read."""
    for kind in (Manifest, ImatrixManifest) if exists(store, whole + SUFFIX) else ():
        with suppress(InputError):
            return kind.read(store.path(whole + SUFFIX))
    return None


def unchanged_outputs(store: Store, whole: str) -> list[str]:
    """Return the files of the output named `whole` that still have the hashes in their manifest."""
    manifest = read_manifest(store, whole)
    return [
        each.file
        for each in (manifest.outputs if manifest else ())
        if each.file == whole or is_shard_of(each.file, whole)
        if exists(store, each.file) and store.sha256(each.file) == each.sha256
    ]


def require_replaceable(
    store: Store,
    whole: str,
    names: Collection[str],
    *,
    origins: Callable[[], Sequence[Origin]] | None = None,
    named_by_user: bool = False,
) -> None:
    """Raise InputError unless an output and its manifest may be written, and an older one of that name removed.

    Args:
        whole: the output's name without shard numbers.
        names: the files that will be written: `whole`, or its shards.
        origins: returns the source and any adapter of the new output. Leave it out if any source will do.
        named_by_user: whether `whole` was given with --outfile.
    """
    manifest = read_manifest(store, whole)
    if not manifest and exists(store, whole + SUFFIX):
        raise cannot_replace_error(store, whole + SUFFIX)
    existing = [name for name in names if exists(store, name) and not (named_by_user and name == whole)]
    unchanged = unchanged_outputs(store, whole) if existing or not named_by_user else []
    if foreign := [name for name in existing if name not in unchanged]:
        raise cannot_replace_error(store, foreign[0])
    if manifest and unchanged and origins and not named_by_user:
        new, old = origins(), [manifest.source, *filter(None, [manifest.adapter])]
        if len(new) != len(old) or not all(map(Origin.is_same_as, new, old)):
            raise cannot_replace_error(store, unchanged[0], OTHER_SOURCE)
