"""Hashes a source's files in the background, while the worker imports and writes."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from portkit.checkpoint.hub.streaming import RemoteFile
from portkit.checkpoint.source import Source
from portkit.conversion.manifest import Origin
from portkit.errors import ConversionError
from portkit.system.hashes import FileStatus, cached_sha256
from portkit.system.machine import cores, file_sha256, lower_thread_priority


def file_statuses(*sources: Source | None) -> dict[Path, FileStatus | None]:
    """Of the files in their folders, taken before any is read."""
    paths = (each.folder / name for each in sources if each and each.folder for name in each.names)
    return {path: FileStatus.of(path) for path in paths}


def changed(name: str) -> ConversionError:
    return ConversionError(f"{name} changed during the conversion. Let its writer finish, and run it again.")


class SourceFiles:
    """Files that a conversion reads, so that any change to them shows."""

    def __init__(
        self,
        source: Source,
        files: Mapping[str, Path],
        seen: Mapping[Path, FileStatus | None] = {},
        streamed: Mapping[str, RemoteFile] = {},
    ) -> None:
        self.source, self.files, self.streamed = source, dict(sorted(files.items())), streamed
        found = {name: seen.get(path) or FileStatus.of(path) for name, path in self.files.items()}
        if gone := [name for name, identity in found.items() if not identity]:
            raise changed(gone[0])
        self.before = {name: identity for name, identity in found.items() if identity}

        self._hashes: Mapping[str, Future[str] | str] = {}

    @contextmanager
    def hashing(self) -> Iterator[None]:
        """Hash the files in the background while the block runs, the largest first."""
        stop, names = threading.Event(), sorted(self.files, key=lambda name: -self.before[name].size)
        with ThreadPoolExecutor(min(cores(), 4), initializer=lower_thread_priority) as pool:
            self._hashes = {name: pool.submit(cached_sha256, self.files[name], stop) for name in names}
            try:
                yield
            finally:
                stop.set()

    def origin(self, as_stated: bool = False) -> Origin:
        """Wait for the hashes. With `as_stated`, a streamed file gets the hub's hash, and isn't fetched."""
        hashes = {name: each if isinstance(each, str) else each.result() for name, each in self._hashes.items()}
        self._hashes = dict(hashes)  # now it pickles
        self.require_unchanged(hashes)
        for name, remote in self.streamed.items():
            hashes[name] = remote.etag if as_stated and len(remote.etag) == 64 else remote.sha256()
        source, files = self.source, dict(sorted(hashes.items()))
        return Origin(repo=source.repo, revision=source.revision, subfolder=source.subfolder, files=files)

    def on_this_machine(self) -> "SourceFiles":
        """Return the same files as another machine that shares them sees them. Only sizes and times are the same."""
        twin = SourceFiles(self.source, self.files)
        if other := [name for name in self.files if twin.before[name][2:5] != self.before[name][2:5]]:
            raise changed(other[0])
        twin._hashes = self._hashes
        return twin

    def require_unchanged(self, hashes: Mapping[str, str] = {}) -> None:
        """After a chmod or a new link the times tell nothing, and the file is hashed again."""
        for name, path in self.files.items():
            if (now := FileStatus.of(path)) == (before := self.before[name]):
                continue
            if not now or now[:4] != before[:4] or now.access == before.access:
                raise changed(name)
            if name in hashes and file_sha256(path) != hashes[name]:
                raise changed(name)


@contextmanager
def watching(inputs: Sequence[SourceFiles]) -> Iterator[None]:
    """If the block fails and an input has changed, then that is the cause."""
    try:
        yield
    except Exception:
        for each in inputs:
            each.require_unchanged()
        raise
