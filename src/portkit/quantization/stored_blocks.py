"""Stores the rows that GPTQ has rounded, until the writer puts them into the output."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from portkit.system.resuming import load_arrays, save_arrays


@dataclass(frozen=True)
class StoredBlocks:
    """The rounded rows of one tensor, in a file for each batch. A stack of experts has several matrices."""

    folder: Path

    def _path(self, matrix: int, rows: Any) -> Path:
        return self.folder / f"{matrix}-{int(rows[0])}-{int(rows[-1])}.npz"

    def save(self, matrix: int, rows: Any, blocks: Any) -> None:
        """Store the blocks of these rows, whose numbers ascend."""
        save_arrays(self._path(matrix, rows), {"rows": np.asarray(rows), "blocks": blocks})

    def load(self, matrix: int, rows: Any) -> Any:
        """Return the blocks that were saved for these rows, or None."""
        return load_arrays(self._path(matrix, rows)).get("blocks")

    @cached_property
    def _batches(self) -> dict[int, list[tuple[int, int, Path]]]:
        batches = defaultdict(list)
        for path in self.folder.glob("[0-9]*.npz"):
            matrix, first, last = map(int, path.stem.split("-"))
            batches[matrix].append((first, last, path))
        return batches

    def fill(self, matrix: int, start: int, blocks: Any) -> Any:
        """Copy the stored rows into `blocks`, which begins at row `start`. Return a mask of the rows that it lacks."""
        lacking = np.ones(len(blocks), bool)
        for first, last, path in self._batches.get(matrix, ()):
            if first < start + len(blocks) and last >= start:
                batch = _read(path)
                wanted = slice(*np.searchsorted(batch["rows"], [start, start + len(blocks)]))
                places = batch["rows"][wanted] - start
                blocks[places], lacking[places] = batch["blocks"][wanted], False
        return lacking


_read = lru_cache(maxsize=4)(load_arrays)  # the next rows are probably in the same files
