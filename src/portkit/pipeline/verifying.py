"""Defines `portkit.verify`, which checks a GGUF against its source model, or against a port's stored oracle."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from portkit.checkpoint.ggufs import first_shard, require_gguf
from portkit.checkpoint.source import Source, open_source
from portkit.checks import FAILED, Findings
from portkit.conversion.context import ConversionContext, new_context
from portkit.conversion.locked import LockedRecipe
from portkit.conversion.lossless import planned_headers
from portkit.conversion.port import Port, open_port
from portkit.conversion.reading import read_checkpoint, with_adapter_to_merge
from portkit.conversion.target import resolve_target
from portkit.errors import InputError
from portkit.events import SILENT, Reporter, WithoutWarnings
from portkit.gguf_file import assembling
from portkit.gguf_file.model import GgufModel
from portkit.options import ChatOptions, Options, PathLike, RunOptions, takes_options
from portkit.pipeline.stated_source import StatedSource, stated_source
from portkit.runtime.binaries import open_runtime
from portkit.system.machine import file_sha256
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure_tree
from portkit.verification.locked_file import LockedFile
from portkit.verification.oracle import Oracle
from portkit.verification.reference import Reference, from_oracle, from_source, shipped_corpus
from portkit.verification.report import Report
from portkit.verification.run_checks import verify_file, verify_header

REPAIRABLE = {"tokens", "chat", "settings", "metadata"}  # the checks whose failures `repair` can fix


@takes_options(
    "revision", "subfolder", "strict", "max_kl", RunOptions, "runtime", "architecture", "trust_remote_code", ChatOptions
)
def verify(
    gguf: PathLike,
    *,
    source: PathLike | None = None,
    port: PathLike | None = None,
    lora: PathLike | None = None,
    adapter: PathLike | None = None,
    mmproj: PathLike | None = None,
    header_only: bool = False,
    reporter: Reporter = SILENT,
    **options: Any,
) -> Report:
    """Compare a GGUF with its source model, or with a port's oracle, and return the result of each check.

    Args:
        gguf: The file, or the first of its shards, whoever made it. On the hub: owner/repo:Q4_K_M.
        source: The source model's folder or hub id. The default is the one that the file or its card states.
        port: A port whose oracle stands in for the source, so that no weights are needed.
        lora: A GGUF adapter to run on top of the file.
        adapter: The PEFT adapter that `lora`, or a merged file, came from.
        mmproj: The model's projector, to verify too.
        header_only: Check only the tokens, the template and the settings, with no weights from either side.
        reporter: Gets the progress and the warnings.
    """
    chosen = Options(**options)
    file = require_gguf(gguf)
    for path in (lora, mmproj, chosen.corpus):
        if path is not None and not Path(path).is_file():
            raise InputError(f"There is no file {path}. Check the path.")
    needs_weights = (port, lora, adapter, mmproj, chosen.strict, chosen.corpus, chosen.device, chosen.runtime_args)
    if header_only and (any(needs_weights) or chosen.max_kl is not None):
        raise InputError("--header-only runs nothing, and compares with --source alone. Leave out the other flags.")
    if chosen.subfolder and source is None:
        raise InputError("--subfolder is a folder of --source. Give that too, or leave it out.")
    if (lora and not adapter) or (adapter and source is None):
        raise InputError("To verify an adapter, give --source BASE, --lora FILE and --adapter DIR.")
    if chosen.max_kl is not None and not chosen.max_kl >= 0:
        raise InputError(f"--max-kl is {chosen.max_kl}. Give a number that is not negative.")
    with workspace() as scratch:
        headers = cache(lambda: GgufModel.read(first_shard(file, scratch)))
        stated = _require_stated_source(file, headers(), reporter) if source is None and port is None else None
        if stated:
            source = f"hf.co/{stated.repo}"
            chosen = replace(chosen, revision=chosen.revision or stated.revision, subfolder=stated.subfolder)
        opened = None if port is None else open_port(port)
        if source is not None:
            context = new_context(resolve_target(source, chosen), chosen, reporter)
            opened = opened or context.target.port
            architecture = chosen.architecture or (opened and opened.settings.architecture)
            context = context.with_options(wrapper=opened and opened.wrapper, architecture=architecture)
            if header_only:
                return _with_advice(_verify_header(headers(), context, scratch), stated)
            reference = source_reference(context, adapter, bool(lora))
        else:
            assert opened
            reference = _port_reference(opened, chosen.corpus)
    report = verify_file(
        first_shard(file),
        open_runtime(chosen.runtime, reporter, device=chosen.device),
        reference,
        chosen,
        lora=Path(lora) if lora else None,
        projector=Path(mmproj) if mmproj else None,
        published=opened.settings.published if opened else None,
    )
    report = replace(report, strict=chosen.strict)
    return report if source is None or adapter else _with_advice(report, stated)


def _with_advice(report: Report, stated: StatedSource | None) -> Report:
    """If a comparison with a source failed, add what to try next to its report."""
    failed = {check.name for check in report.checks if check.status == FAILED}
    if failed and stated and stated.may_be_its_parent:
        advice = f"The file may still be right: {stated.repo} may be only the model that its source was tuned from."
        return replace(report, advice=f"{advice} Name the source with --source.")
    if failed & REPAIRABLE and "tensors" not in failed:
        return replace(report, advice="If this is the file's source, `portkit repair` can give a copy its metadata.")
    return report


def _verify_header(model: GgufModel, context: ConversionContext, scratch: Path) -> Report:
    context = read_without_weights(context, scratch)
    expected = assembling.parse(planned_headers(context)[0])
    return verify_header(model, open_runtime(context.options.runtime, context.reporter), from_source(context), expected)


def _require_stated_source(file: Source, model: GgufModel, reporter: Reporter) -> StatedSource:
    """Return the source that a file states, and report it."""
    if not (stated := stated_source(file, model.header)):
        raise InputError(
            f"{file.names[0]} doesn't state its source. Say what to compare with: --source SOURCE, or --port PORT."
        )
    (reporter.warn if stated.may_be_its_parent else reporter.step)(f"The source is taken to be {stated}")
    return stated


def read_for_comparing(
    context: ConversionContext, adapter: PathLike | None = None, headers_in: Path | None = None
) -> ConversionContext:
    """Return the context with its source, and any adapter to merge. With `headers_in`, no weights are downloaded."""
    findings = context.findings
    context.reporter.step(f"Reading {context.target.label}")
    context = with_adapter_to_merge(
        replace(context, target=replace(context.target, merged=open_source(adapter))) if adapter else context
    )
    checkpoint = read_checkpoint(context, headers_only=headers_in, must_convert=False)
    if checkpoint.unrecognised:
        findings.refuse(checkpoint.unrecognised)
    findings.raise_problems()
    return replace(
        context, source=checkpoint, checkpoint=checkpoint, tree=ensure_tree(context.commit, context.reporter)
    )


def read_without_weights(context: ConversionContext, scratch: Path) -> ConversionContext:
    """Read the source with the headers of its weights, since some settings follow from shapes, or else without."""
    if context.target.merged:
        raise InputError(
            "An adapter has to be merged to give a header, and that needs weights. Leave out --header-only."
        )
    with suppress(InputError):
        quiet = replace(context, findings=Findings(context.options.skip_checks, WithoutWarnings(context.reporter)))
        if (with_shapes := read_for_comparing(quiet, headers_in=scratch)).checkpoint.tensors:
            return with_shapes
    return read_for_comparing(context.with_flag("vocab_only"))


def source_reference(context: ConversionContext, adapter: PathLike | None = None, on_top: bool = False) -> Reference:
    """Read the context's source, and return it as a reference. An adapter is merged, unless it runs `on_top`."""
    context = read_for_comparing(context, adapter)
    return (
        from_source(replace(context, adapter_to_merge=None), context.adapter_to_merge)
        if on_top
        else from_source(context)
    )


def _port_reference(port: Port, corpus: Path | None) -> Reference:
    published = port.settings.published
    if corpus and not published:
        raise InputError(
            f"{port.name} states no published perplexity, and its oracle has its own text. Leave out --corpus."
        )
    if port.oracle_path.exists():
        return from_oracle(Oracle.read(port.oracle_path), port.name, _locked_file(port))
    if corpus and published and file_sha256(corpus) == published.corpus_sha256:
        return Reference(f"the published perplexity of {port.name}", shipped_corpus())
    raise InputError(f"{port.name} has no oracle yet. Make one with `portkit lock`, or verify with --source.")


class _Measured(BaseModel):
    mean_kl: float | None = None


class _LockedHashes(LockedRecipe):
    """The part of port.lock that verifying reads."""

    metadata: dict[str, str]
    tensors: dict[str, str]
    measured: list[_Measured]  # the last is of the locked type


def _locked_file(port: Port) -> LockedFile:
    if not port.lock_path.exists():
        return LockedFile()
    lock = _LockedHashes.read(port.lock_path)
    return LockedFile(lock.metadata, lock.tensors, lock.measured[-1].mean_kl)
