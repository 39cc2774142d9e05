"""Writes a GGUF's tensors in any order: each at its place, at the moment that it is first read back."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.errors import ConversionError
from portkit.gguf_file.header import Header
from portkit.gguf_file.model import GgufModel, piece_sizes
from portkit.gguf_file.scan import Scan, scan
from portkit.system.files import link
from portkit.wrappers.job import PART
from portkit.wrappers.sink import chunks_of

Write = Callable[[Any], None]  # writes one tensor to a file object


@dataclass(frozen=True)
class UnwrittenModel(GgufModel):
    paths: Sequence[Path]
    unwritten: dict[str, Write]
    wrote: Callable[[int], None]

    @classmethod
    def create(
        cls,
        shards: Mapping[Path, tuple[bytes, Header]],
        writers: Mapping[str, Write],
        links: Path,
        wrote: Callable[[int], None],
    ) -> "UnwrittenModel":
        """Create the files, with their headers and at their full size. `links` is a folder for their final names."""
        for path, (header_bytes, header) in shards.items():
            with path.open("wb") as file:
                file.write(header_bytes)
                file.truncate(header.padded_end)
        tensors = {each.name: (path, each) for path, (_, header) in shards.items() for each in header.tensors}
        first, *others = paths = list(shards)
        # llama.cpp finds shards by their names.
        names = [link(links / path.name.removesuffix(PART), path) for path in paths] if others else paths
        return cls(names[0], shards[first][1], tensors, paths, dict(writers), wrote)

    def pieces(self, name: str) -> Iterator[bytes]:
        """Yield a tensor's pieces as the file has them, each just after it has been written."""
        (path, tensor), writing, written, needed = self.tensors[name], self._write(name), 0, 0
        with path.open("rb", buffering=0) as file:
            file.seek(tensor.offset)
            for size in piece_sizes(tensor):
                needed += size
                while written < needed:
                    written = next(writing, tensor.nbytes)
                yield file.read(size)
        deque(writing, maxlen=0)

    def _write(self, name: str) -> Iterator[int]:
        """Write a tensor unless it has been, and yield the number of bytes so far."""
        if name not in self.unwritten:
            return
        (path, tensor), written = self.tensors[name], 0
        with path.open("r+b") as file:
            file.seek(tensor.offset)
            for chunk in chunks_of(self.unwritten.pop(name), path.parent):
                if (written := written + len(chunk)) > tensor.nbytes:
                    break
                file.write(chunk)
                file.flush()
                yield written
        if written != tensor.nbytes:
            raise ConversionError(f"{name} doesn't have the size that the header says. Report this with --verbose.")
        self.wrote(written)

    def finish(self) -> list[Scan]:
        """Write the remaining tensors, in the order in which they were given, and scan each file."""
        for name in list(self.unwritten):
            deque(self._write(name), maxlen=0)
        return [scan(path) for path in self.paths]
