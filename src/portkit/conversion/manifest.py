"""OUTFILE.manifest.json: what a file was made from. It holds no path and no time, so it is repeatable too."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from portkit.errors import ConversionError
from portkit.source import Source
from portkit.stored import Commit, Record, Sha256, Stored

SUFFIX = ".manifest.json"


class Origin(Record):
    repo: str | None = None
    revision: Commit | None = None
    files: dict[str, Sha256]


class OutputFile(Record):
    file: str
    size: int
    sha256: Sha256


class Manifest(Stored):
    source: Origin
    adapter: Origin | None = None
    imatrix_sha256: Sha256 | None = None
    upstream_commit: Commit
    patches: list[str]
    without: list[str] = []
    skipped_checks: list[str] = []
    outtype: str
    model_name: str | None = None
    pre_tokenizer: str | None = None
    upstream_args: list[str] = []
    libraries: dict[str, str]
    outputs: list[OutputFile]


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Hashes:
    """Hashes a source's files in the background, while the worker imports and writes."""

    def __init__(
        self, source: Source, files: Mapping[str, Path], pool: ThreadPoolExecutor, stop: threading.Event
    ) -> None:
        self.source, self.files, self.stop = source, dict(sorted(files.items())), stop
        self.before = {name: _identity(path) for name, path in self.files.items()}
        self.pending = {name: pool.submit(self._hash, path) for name, path in self.files.items()}

    def _hash(self, path: Path) -> str:
        digest, buffer = sha256(), memoryview(bytearray(2**20))
        with path.open("rb", buffering=0) as file:
            while not self.stop.is_set() and (count := file.readinto(buffer)):
                digest.update(buffer[:count])
        return digest.hexdigest()

    def origin(self) -> Origin:
        hashes = {name: future.result() for name, future in self.pending.items()}
        for name, path in self.files.items():
            if not path.exists() or _identity(path) != self.before[name]:
                raise ConversionError(f"{name} changed during the conversion. Let its writer finish, and run it again.")
        return Origin(repo=self.source.repo, revision=self.source.revision, files=hashes)


@contextmanager
def hashing(source: Source, files: Mapping[str, Path]) -> Iterator[Hashes]:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield Hashes(source, files, pool, stop)
        finally:
            stop.set()
