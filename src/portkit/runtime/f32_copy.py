"""Writes a copy of a GGUF with every weight in F32, for a runtime that can't be handed its weights one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from portkit.errors import ConversionError
from portkit.gguf_file.model import GgufModel, decode
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import tensor_bytes, write_header
from portkit.runtime.engine import Engine, Unsupported
from portkit.system.machine import require_disk
from portkit.system.workspace import workspace


@contextmanager
def f32_copy(gguf: Path, engine: Engine) -> Iterator[Path]:
    """Yield the copy, with the weights that the engine's feed gives, and otherwise with the file's own."""
    model = GgufModel.read(gguf)
    stored = {name: tensor for name, (_, tensor) in model.tensors.items()}
    tensors = [each if tensor_type(each.type).is_integer else replace(each, type="F32") for each in stored.values()]
    try:
        require_disk(engine.scratch, sum(tensor_bytes(each.shape, each.type) for each in tensors))
    except ConversionError as error:
        raise Unsupported(f"This runtime needs a copy of the model in F32. {error}") from error

    def write(file: IO[bytes], name: str, kind: str, data: Any) -> None:
        file.write(data if tensor_type(kind).is_integer else decode(data, replace(stored[name], type=kind)))

    with workspace(engine.scratch) as folder:
        offsets = write_header(path := folder / "f32.gguf", model.header, tensors)
        with path.open("r+b") as file:
            for name, offset in offsets.items():
                file.seek(offset)
                if engine.feed:
                    engine.feed(name, partial(write, file, name))
                for piece in model.pieces(name) if file.tell() == offset else ():
                    write(file, name, stored[name].type, piece)
        yield path
