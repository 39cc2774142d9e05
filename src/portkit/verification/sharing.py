"""Lets the proofs of one source's outputs, which may run on several machines, share what is the same for them all."""

import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from portkit.system.fingerprint import hash_inputs

T = TypeVar("T")


def shared_result(folder: Path | None, key: object, compute: Callable[[], T]) -> T:
    """Return the result that the folder has under this key, or compute it and store it there. None shares nothing."""
    if not folder:
        return compute()
    if (path := folder / f"{hash_inputs(key)}.pickle").exists():
        return cast(T, pickle.loads(path.read_bytes()))
    result = compute()
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        pickle.dump(result, file)
    Path(file.name).replace(path)
    return result
