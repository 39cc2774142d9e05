"""Decides where the output goes, and refuses places where it would destroy something."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from portkit.errors import InputError


def destination(outfile: str | None, default_name: str) -> Path:
    """An absolute path, whose name may still hold upstream's `{ftype}` template."""
    if outfile is None:
        return Path.cwd() / default_name
    path = Path(outfile).expanduser()
    if path.is_dir() or outfile.endswith(os.sep):
        return path.resolve() / default_name
    return path.parent.resolve() / path.name


def fill_template(name: str, outtype: str) -> str:
    return re.sub(
        r"\{(ftype|outtype|FTYPE|OUTTYPE|)\}", lambda m: outtype.upper() if m[1].isupper() else outtype.lower(), name
    )


def as_template(name: str) -> str:
    """Upstream formats the name, so braces that are no template have to be doubled."""
    return re.sub(r"\{(?:ftype|outtype|FTYPE|OUTTYPE)\}|([{}])", lambda m: m[1] * 2 if m[1] else m[0], name)


def guard(path: Path, inputs: Iterable[Path], tree: Path) -> None:
    if path.is_relative_to(tree.resolve()):
        raise InputError(f"{path} is inside llama.cpp's tree, which stays untouched. Choose another --outfile.")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another --outfile.")
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"The output {path} is one of the inputs. Choose another --outfile.")


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} can't be made: {error.strerror}. Choose another --outfile.") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"The folder {folder} is not writable. Choose another --outfile.")
