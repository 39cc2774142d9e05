"""Decides where the output goes, and refuses places where it would destroy something."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion.manifest import MATRIX_SUFFIX, SUFFIX
from portkit.conversion.outtypes import by_converter
from portkit.conversion.reading import Reading
from portkit.errors import InputError
from portkit.intake.options import PARTS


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


def places(reading: Reading) -> Iterator[tuple[str, Path]]:
    """Each output's type, and where it goes. The folders are made."""
    request, options, found = reading.request, reading.options, dict[Path, str]()
    companion = options.asked.flag(*PARTS[:4])
    stem = request.target.file_stem + ("-LoRA" if request.base else "-merged" if request.merge else "")
    kind = "vocab" if "vocab_only" in options.asked else "{FTYPE}"
    for outtype in request.outtypes:
        if outtype == "auto" and request.merge:  # the merged weights are float32, and must not sway upstream's choice
            outtype = "bf16" if lossless_type(reading.source) == "bf16" else "f16"
        path = destination(options.outfile, f"{companion[2:] + '-' if companion else ''}{stem}-{kind}.gguf")
        if outtype != "auto" and (not by_converter(outtype, options) or options.outfile):
            path = path.with_name(fill_template(path.name, outtype))
        if path in found and "{" not in path.name:
            raise InputError(f"{found[path]} and {outtype} would both be {path}. Give --outfile a folder.")
        guard(path, reading)
        prepare_folder(path.parent)
        found[path] = outtype
        yield outtype, path


def _protected(reading: Reading) -> list[Path]:
    """The files that are read, and everything else in their folders but our own outputs."""
    paths = [path for path in (reading.options.imatrix, reading.options.calibration) if path]
    for each in reading.inputs:
        paths += each.files.values()
        if folder := each.source.folder:
            paths += [
                folder / name for name in each.source.names if not name.endswith((".gguf", SUFFIX, MATRIX_SUFFIX))
            ]
    return paths


def guard(path: Path, reading: Reading) -> None:
    if path.is_relative_to(reading.tree.resolve()):
        raise InputError(f"{path} is inside llama.cpp's tree, which stays untouched. Choose another --outfile.")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another --outfile.")
    if any(source.exists() and path.samefile(source) for source in _protected(reading)):
        raise InputError(f"The output {path} is one of the inputs. Choose another --outfile.")


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} can't be made: {error.strerror}. Choose another --outfile.") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"The folder {folder} is not writable. Choose another --outfile.")
