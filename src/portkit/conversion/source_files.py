"""Hashes a source's files in the background, and detects whether any changes during the conversion."""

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
    """Return the status of each file in the sources' folders. Call this before reading any of them."""
    paths = (each.folder / name for each in sources if each and each.folder for name in each.names)
    return {path: FileStatus.of(path) for path in paths}


def changed(name: str) -> ConversionError:
    return ConversionError(f"{name} changed during the conversion. Let its writer finish, and run it again.")


class SourceFiles:
    """The files that a conversion reads, with their initial status, so that any change is detected."""

    def __init__(
        self,
        source: Source,
        files: Mapping[str, Path],
        seen: Mapping[Path, FileStatus | None] = {},
        streamed: Mapping[str, RemoteFile] = {},
    ) -> None:
        self.source, self.files, self.streamed = source, dict(sorted(files.items())), streamed
        statuses = {name: seen.get(path) or FileStatus.of(path) for name, path in self.files.items()}
        if missing := [name for name, status in statuses.items() if not status]:
            raise changed(missing[0])
        self.before = {name: status for name, status in statuses.items() if status}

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
        """Wait for the hashes and return them. With `as_stated`, use the hub's hash instead of fetching a file."""
        hashes = {name: each if isinstance(each, str) else each.result() for name, each in self._hashes.items()}
        self._hashes = dict(hashes)  # without futures, this object can be pickled
        self.require_unchanged(hashes)
        for name, remote in self.streamed.items():
            hashes[name] = remote.etag if as_stated and len(remote.etag) == 64 else remote.sha256()
        source, files = self.source, dict(sorted(hashes.items()))
        return Origin(repo=source.repo, revision=source.revision, subfolder=source.subfolder, files=files)

    def on_this_machine(self) -> "SourceFiles":
        """Return these files as seen from another machine that shares them. Only sizes and times must match."""
        local = SourceFiles(self.source, self.files)
        if differing := [name for name in self.files if local.before[name][2:5] != self.before[name][2:5]]:
            raise changed(differing[0])
        local._hashes = self._hashes
        return local

    def require_unchanged(self, hashes: Mapping[str, str] = {}) -> None:
        """Raise if a file has changed. A chmod or a new link also moves its ctime, so then it is hashed again."""
        for name, path in self.files.items():
            if (now := FileStatus.of(path)) == (before := self.before[name]):
                continue
            if not now or now[:4] != before[:4] or now.access == before.access:
                raise changed(name)
            if name in hashes and file_sha256(path) != hashes[name]:
                raise changed(name)


@contextmanager
def blame_changed_inputs(inputs: Sequence[SourceFiles]) -> Iterator[None]:
    """Report a changed input file as the cause, if the block fails and one has changed."""
    try:
        yield
    except Exception:
        for each in inputs:
            each.require_unchanged()
        raise
