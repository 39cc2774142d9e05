"""Decides where the output goes, and refuses places where it would destroy something."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion.artifact import Artifact
from portkit.conversion.manifest import MATRIX_SUFFIX, SUFFIX
from portkit.conversion.outtypes import by_converter
from portkit.conversion.reading import Reading
from portkit.errors import InputError
from portkit.intake.options import PARTS
from portkit.system.files import real, roomy
from portkit.system.workspace import recover

FIELD = re.compile(r"\{(ftype|outtype|FTYPE|OUTTYPE|)\}|[{}]")


def destination(outfile: str | None, default_name: str) -> Path:
    """An absolute path."""
    if outfile is None:
        return roomy(Path.cwd() / default_name)
    path = Path(outfile).expanduser()
    if not _is_folder(outfile) and path.name.encode(errors="replace").decode() != path.name:
        raise InputError(
            f"The name {path.name!a} is not valid UTF-8, which a manifest needs. Choose another --outfile."
        )
    return roomy(real(path) / default_name if _is_folder(outfile) else real(path.parent) / path.name)


def _is_folder(outfile: str) -> bool:
    return roomy(Path(outfile).expanduser()).is_dir() or outfile.endswith((os.sep, "/"))


def fill_template(text: str, outtype: str) -> str:
    return FIELD.sub(lambda m: m[0] if m[1] is None else outtype.upper() if m[1].isupper() else outtype.lower(), text)


def as_template(name: str) -> str:
    """Upstream formats the name, so its braces have to be doubled."""
    return name.replace("{", "{{").replace("}", "}}")


def places(reading: Reading, guess: Callable[[], str]) -> Iterator[Artifact]:
    """Yield each output with its type and destination. Its `folder` is the destination's, until it gets a workspace.

    The folders are made. Only what the user wrote in --outfile is a template. `guess` says what `auto` will be.
    """
    request, options, found = reading.request, reading.options, dict[Path, str]()
    companion, given = options.asked.flag(*PARTS[:4]), options.outfile
    stem = request.target.file_stem + ("-LoRA" if request.base else "-merged" if request.merge else "")
    stem = f"{companion[2:]}-{stem}" if companion else stem
    for outtype in request.outtypes:
        if outtype == "auto" and request.merge:  # the merged weights are float32, and must not sway upstream's choice
            outtype = "bf16" if lossless_type(reading.source) == "bf16" else "f16"
        if outtype == "auto" and given and fill_template(os.path.dirname(given), "") != os.path.dirname(given):  # noqa: PTH120
            outtype = guess()
        outfile = given and (given if outtype == "auto" else fill_template(given, outtype))
        kind = "vocab" if "vocab_only" in options.asked else "{FTYPE}"
        path, template = destination(outfile, f"{stem}-{fill_template(kind, outtype)}.gguf"), None
        if not outfile or _is_folder(outfile):
            if outtype == "auto" or (by_converter(outtype, options) and not outfile):  # it may be NVFP4
                template = f"{as_template(stem)}-{kind}.gguf"
        elif outtype == "auto":
            template = FIELD.sub(lambda m: m[0] * (2 if m[1] is None else 1), path.name)
        if path in found:
            raise InputError(f"{found[path]} and {outtype} would both be {path}. Give --outfile a folder.")
        guard(path, reading)
        prepare_folder(path.parent)
        found[path] = outtype
        recover(path.parent)
        named = bool(outfile) and not _is_folder(str(outfile))
        yield Artifact(outtype, path, path.parent, template, named, plan=options.plan)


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
    if path.is_relative_to(real(reading.tree)):
        raise InputError(f"{path} is inside llama.cpp's tree, which stays untouched. Choose another --outfile.")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another --outfile.")
    if any(source.exists() and path.samefile(source) for source in _protected(reading)):
        raise InputError(f"The output {path} is one of the inputs. Choose another --outfile.")


def prepare_folder(folder: Path, flag: str = "--outfile") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} can't be made: {error.strerror}. Choose another {flag}.") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"The folder {folder} is not writable. Choose another {flag}.")
