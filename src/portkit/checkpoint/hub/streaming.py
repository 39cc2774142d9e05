"""Reads weights straight from the hub, for `--stream`: several parts at once, and every byte checked.

A sha256 needs the bytes in order, but the converter reads in any order. So each page's checksum is recorded when it
is first fetched, and a page that is fetched again, for the hash or by another process, has to match it.
"""

import hashlib
import threading
import zlib
from array import array
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

from portkit.checkpoint.hub.client import HubFile
from portkit.errors import ConversionError

PAGE = 2**18  # bytes
REQUEST, AHEAD, KEPT = 32, 192, 768  # pages: per request, prefetched, and cached
GAP = 384  # if a read is at most this many pages ahead of the hash, hash up to it, to avoid fetching them twice
AT_ONCE = 6  # concurrent requests


@dataclass(frozen=True)
class RemoteFile:
    file: HubFile
    size: int
    etag: str
    ledger: Path  # the pages' checksums, shared by all processes

    @classmethod
    def open(cls, file: HubFile, folder: Path) -> "RemoteFile":
        size, etag = file.stated()
        ledger = folder / f"{hashlib.sha256(file.url.encode()).hexdigest()}.pages"
        ledger.write_bytes(bytes(8 * -(-size // PAGE)))
        return cls(file, size, etag, ledger)

    def peek(self, start: int, count: int) -> bytearray:
        """Return a few bytes, such as a header, without prefetching."""
        count, first = max(0, min(count, self.size - start)), start // PAGE
        return _last_fetched(self, range(first, -(-(start + count) // PAGE)))[start - first * PAGE :][:count]

    def read(self, start: int, count: int, end: int) -> bytearray:
        """Return a byte range, and prefetch towards `end`, the offset up to which the caller will read."""
        return _stream().read(self, start, count, end)

    def sha256(self) -> str:
        """Return the file's sha256, fetching what is not yet hashed. Raise if it doesn't match the hub's ETag."""
        if not (hash_file := self.ledger.with_suffix(".sha256")).exists():
            hash_file.write_text(_stream().finish(self))
        return hash_file.read_text()

    def fetch(self, pages: range) -> bytearray:
        data = self.file.read(pages.start * PAGE, min(pages.stop * PAGE, self.size) - pages.start * PAGE)
        view = memoryview(data)
        sums = array("Q", (1 + zlib.crc32(view[at : at + PAGE]) for at in range(0, len(data), PAGE)))
        with self.ledger.open("r+b") as ledger:
            ledger.seek(8 * pages.start)
            if any(old not in (0, new) for old, new in zip(array("Q", ledger.read(8 * len(sums))), sums, strict=True)):
                raise self.mismatch()
            ledger.seek(8 * pages.start)
            ledger.write(sums)
        return data

    def mismatch(self) -> ConversionError:
        return ConversionError(
            f"The data received for {self.file.name} doesn't have the hash that the hub states ({self.etag}). "
            "Run it again; if it persists, a proxy or a mirror is changing the file."
        )


_last_fetched = lru_cache(maxsize=2)(RemoteFile.fetch)


class _Hash:
    def __init__(self, remote: RemoteFile) -> None:
        self.next, self.lock = 0, threading.Lock()
        self.digests = [hashlib.sha256(), *[hashlib.sha1(b"blob %d\0" % remote.size)] * (len(remote.etag) == 40)]


class _Stream:
    """A per-process LRU cache of the pages of all streamed files."""

    def __init__(self) -> None:
        # (ledger, page) -> (response, the page's offset in it)
        self.pages = OrderedDict[tuple[Path, int], tuple[Future[bytearray], int]]()
        self.hashes: dict[Path, _Hash] = {}
        self.pool, self.lock = ThreadPoolExecutor(AT_ONCE), threading.Lock()

    def _prefetch(self, remote: RemoteFile, pages: range) -> tuple[Future[bytearray], int]:
        """Start fetching any missing pages. Return the first page's future, and its offset in that response."""
        with self.lock:
            missing = [page for page in pages if (remote.ledger, page) not in self.pages]
            for _, group in groupby(enumerate(missing), lambda each: (each[1] - each[0], each[1] // REQUEST)):
                run = [page for _, page in group]
                response = self.pool.submit(remote.fetch, range(run[0], run[-1] + 1))
                self.pages.update({(remote.ledger, page): (response, i * PAGE) for i, page in enumerate(run)})
            self.pages.move_to_end((remote.ledger, pages.start))
            while len(self.pages) > KEPT:
                self.pages.popitem(last=False)
            return self.pages[remote.ledger, pages.start]

    def _page(self, remote: RemoteFile, page: int, end: int) -> memoryview:
        horizon = (page + AHEAD) // REQUEST * REQUEST
        response, offset = self._prefetch(remote, range(page, min(horizon, -(-end // PAGE))))
        return memoryview(response.result())[offset : offset + PAGE]

    def _hash_up_to(self, remote: RemoteFile, stop: int) -> _Hash:
        with (state := self.hashes[remote.ledger]).lock:
            while state.next < stop:
                page = self._page(remote, state.next, remote.size)
                for digest in state.digests:
                    digest.update(page)
                state.next += 1
        return state

    def read(self, remote: RemoteFile, start: int, count: int, end: int) -> bytearray:
        data, state = bytearray(count), self.hashes.setdefault(remote.ledger, _Hash(remote))
        is_hashed = remote.ledger.with_suffix(".sha256").exists()  # by an earlier pass
        for page in range(start // PAGE, -(-(start + count) // PAGE)):
            if not is_hashed and state.next <= page <= state.next + GAP:
                self._hash_up_to(remote, page + 1)
            part = self._page(remote, page, end)[max(0, start - page * PAGE) : start + count - page * PAGE]
            at = max(0, page * PAGE - start)
            data[at : at + len(part)] = part
        return data

    def finish(self, remote: RemoteFile) -> str:
        self.hashes.setdefault(remote.ledger, _Hash(remote))
        digests = [each.hexdigest() for each in self._hash_up_to(remote, -(-remote.size // PAGE)).digests]
        if remote.etag not in digests:
            raise remote.mismatch()
        return digests[0]


_stream = cache(_Stream)
