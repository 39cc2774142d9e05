"""`portkit.convert` and `portkit.convert_lora`."""

import os
from collections.abc import Iterable
from pathlib import Path

from portkit import worker
from portkit.checkpoint.source import open_source
from portkit.conversion import pipeline
from portkit.conversion.artifact import Conversion
from portkit.conversion.outtypes import chosen
from portkit.conversion.request import Request
from portkit.events import SILENT, Reporter
from portkit.intake.adapters import Base
from portkit.intake.options import Options, PathLike
from portkit.intake.targets import Target, resolve
from portkit.upstream.sync import ensure
from portkit.upstream.tree import full_commit


def convert(
    target: PathLike,
    *,
    outtype: str | None = None,
    outfile: PathLike | None = None,
    overwrite: bool = False,
    model_name: str | None = None,
    source: PathLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    stream: bool = False,
    upstream: str | None = None,
    without: Iterable[str] = (),
    skip_checks: Iterable[str] = (),
    merge_lora: PathLike | None = None,
    imatrix: PathLike | None = None,
    calibration: PathLike | None = None,
    fit: str | int | None = None,
    tensor_types: Iterable[str] = (),
    token_embedding_type: str | None = None,
    output_tensor_type: str | None = None,
    pre_tokenizer: str | None = None,
    trust_remote_code: bool = False,
    mmproj: bool = True,
    verify: bool = False,
    strict: bool = False,
    max_kl: float | None = None,
    runtime: PathLike | None = None,
    upstream_args: Iterable[str] = (),
    reporter: Reporter = SILENT,
) -> Conversion:
    """Write a GGUF from a port, a checkpoint folder or a hub id. The arguments are those of `portkit convert`."""
    options = Options(
        outtype=chosen(outtype, fit),
        outfile=None if outfile is None else os.fspath(outfile),
        overwrite=overwrite,
        model_name=model_name,
        upstream=upstream,
        without=tuple(without),
        skip_checks=tuple(skip_checks),
        pre_tokenizer=pre_tokenizer,
        trust_remote_code=trust_remote_code,
        imatrix=Path(imatrix) if imatrix else None,
        calibration=Path(calibration) if calibration else None,
        tensor_types=tuple(tensor_types),
        token_embedding_type=token_embedding_type,
        output_tensor_type=output_tensor_type,
        runtime=runtime,
        max_kl=max_kl,
        mmproj=mmproj,
        stream=stream,
        upstream_args=tuple(upstream_args),
    )
    resolved, merge = resolve(target, source, revision, subfolder), open_source(merge_lora) if merge_lora else None
    return pipeline.run(Request(resolved, options, merge=merge, verify=verify, strict=strict), reporter)[0]


def convert_lora(
    adapter: PathLike,
    *,
    base: PathLike | None = None,
    outtype: str | None = None,
    outfile: PathLike | None = None,
    overwrite: bool = False,
    model_name: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    base_revision: str | None = None,
    base_subfolder: str | None = None,
    upstream: str | None = None,
    without: Iterable[str] = (),
    skip_checks: Iterable[str] = (),
    trust_remote_code: bool = False,
    upstream_args: Iterable[str] = (),
    reporter: Reporter = SILENT,
) -> Conversion:
    """Write a GGUF adapter. The arguments are those of `portkit convert-lora`."""
    options = Options(
        outtype=outtype,
        outfile=None if outfile is None else os.fspath(outfile),
        overwrite=overwrite,
        model_name=model_name,
        upstream=upstream,
        without=tuple(without),
        skip_checks=tuple(skip_checks),
        trust_remote_code=trust_remote_code,
        upstream_args=tuple(upstream_args),
    )
    target = Target(open_source(adapter, revision, subfolder), None)
    return pipeline.run(Request(target, options, Base(base, base_revision, base_subfolder)), reporter)[0]


def supported_models(options: Options, reporter: Reporter) -> list[str]:
    tree = ensure(full_commit(options.upstream), reporter)
    names: list[str] = worker.run("portkit.wrappers.vendor:supported_models", tree=tree, last=options.single_use)
    return names
