"""Chooses the output's path, and refuses one that would overwrite an input or llama.cpp's source."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.manifest import IMATRIX_SUFFIX, SUFFIX
from portkit.conversion.outtypes import COPY, file_tag, is_converter_type
from portkit.errors import InputError
from portkit.system.files import long_path, real_path
from portkit.system.workspace import recover
from portkit.upstream.flags import PARTS

TYPE_IN_NAME = re.compile(r"[-._](b?fp?(16|32)|i?q\d\w*)$", re.IGNORECASE)
FIELD = re.compile(r"\{(ftype|outtype|FTYPE|OUTTYPE|)\}|[{}]")


def destination(outfile: str | None, default_name: str) -> Path:
    """Return the output's absolute path. `default_name` is used if --outfile is missing or names a folder."""
    if outfile is None:
        return long_path(Path.cwd() / default_name)
    path = Path(outfile).expanduser()
    if not _is_folder(outfile) and path.name.encode(errors="replace").decode() != path.name:
        raise InputError(
            f"The name {path.name!a} is not valid UTF-8, which a manifest needs. Choose another --outfile."
        )
    return long_path(real_path(path) / default_name if _is_folder(outfile) else real_path(path.parent) / path.name)


def _is_folder(outfile: str) -> bool:
    return long_path(Path(outfile).expanduser()).is_dir() or outfile.endswith((os.sep, "/"))


def fill_template(text: str, outtype: str) -> str:
    return FIELD.sub(lambda m: m[0] if m[1] is None else outtype.upper() if m[1].isupper() else outtype.lower(), text)


def as_template(name: str) -> str:
    """Escape the braces in a file name, because the converter treats the name as a format string."""
    return name.replace("{", "{{").replace("}", "}}")


def plan_output(context: ConversionContext, guess_type: Callable[[], str]) -> Artifact:
    """Choose the output's type and destination, and create its folder.

    `guess_type` returns the type that `auto` will become. Placeholders such as {ftype} are filled in only in what the
    user wrote in --outfile.
    """
    options, target = context.options, context.target
    outtype, given = str(options.outtype), options.outfile
    if target.is_gguf:
        stem = target.file_stem if outtype == COPY else f"{TYPE_IN_NAME.sub('', target.file_stem)}-{file_tag(outtype)}"
        return output_at(context, outtype, given and fill_template(given, outtype), f"{stem}.gguf")
    stem = target.file_stem + "-LoRA" * target.is_adapter
    stem = f"{companion[2:]}-{stem}" if (companion := context.flags.first(*PARTS[:4])) else stem
    if outtype == "auto" and context.adapter_to_merge:  # merged weights are float32, which must not decide the type
        outtype = "bf16" if lossless_type(context.source) == "bf16" else "f16"
    if outtype == "auto" and given and fill_template(os.path.dirname(given), "") != os.path.dirname(given):  # noqa: PTH120
        outtype = guess_type()
    outfile = given and (given if outtype == "auto" else fill_template(given, outtype))
    type_label = "vocab" if "vocab_only" in context.flags else "{FTYPE}"
    name = f"{stem}-{'vocab' if 'vocab_only' in context.flags else file_tag(outtype)}.gguf"
    output, template = output_at(context, outtype, outfile, name), None
    if not output.named_by_user:
        if outtype == "auto" or (is_converter_type(outtype, options) and not outfile):  # it may be NVFP4
            template = f"{as_template(stem)}-{type_label}.gguf"
    elif outtype == "auto":
        template = FIELD.sub(lambda m: m[0] * (2 if m[1] is None else 1), output.destination.name)
    return replace(output, template=template, plan=context.locked.plan)


def output_at(context: ConversionContext, outtype: str, outfile: str | None, default_name: str) -> Artifact:
    """Return an output at --outfile. Its `folder` is the destination's, until it gets a workspace there."""
    check_destination(path := destination(outfile, default_name), context)
    prepare_folder(path.parent)
    recover(path.parent)
    return Artifact(outtype, path, path.parent, named_by_user=bool(outfile) and not _is_folder(str(outfile)))


def _protected_files(context: ConversionContext) -> list[Path]:
    """Return the files that the conversion reads, and all others in their folders except portkit's outputs."""
    paths = [path for path in (context.options.imatrix, context.options.calibration) if path]
    for each in context.inputs:
        paths += each.files.values()
        if folder := each.source.folder:
            paths += [
                folder / name for name in each.source.names if not name.endswith((".gguf", SUFFIX, IMATRIX_SUFFIX))
            ]
    return paths


def check_destination(path: Path, context: ConversionContext) -> None:
    """Raise InputError if `path` is inside llama.cpp's tree, is not a regular file, or is one of the inputs."""
    if path.is_relative_to(real_path(context.tree)):
        raise InputError(f"{path} is inside llama.cpp's tree, which stays untouched. Choose another --outfile.")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another --outfile.")
    if any(source.exists() and path.samefile(source) for source in _protected_files(context)):
        raise InputError(f"The output {path} is one of the inputs. Choose another --outfile.")


def prepare_folder(folder: Path, flag: str = "--outfile") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} can't be made: {error.strerror}. Choose another {flag}.") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"The folder {folder} is not writable. Choose another {flag}.")
