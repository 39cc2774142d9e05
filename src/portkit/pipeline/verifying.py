"""Defines `portkit.verify`, which checks a GGUF against its source model, or against a port's stored oracle."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from portkit.checkpoint.read import read_adapter
from portkit.checkpoint.source import open_source
from portkit.conversion.context import ConversionContext, new_context
from portkit.conversion.locked import LockedRecipe
from portkit.conversion.port import Port, open_port
from portkit.conversion.reading import read_checkpoint
from portkit.conversion.target import resolve_target
from portkit.errors import InputError
from portkit.events import SILENT, Reporter
from portkit.options import ChatOptions, Options, PathLike, RunOptions, takes_options
from portkit.runtime.binaries import open_runtime
from portkit.system.machine import file_sha256
from portkit.upstream.sync import ensure_tree
from portkit.verification.locked_file import LockedFile
from portkit.verification.oracle import Oracle
from portkit.verification.reference import Reference, from_oracle, from_source, shipped_corpus
from portkit.verification.report import Report
from portkit.verification.run_checks import verify_file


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
    reporter: Reporter = SILENT,
    **options: Any,
) -> Report:
    """Compare a GGUF with its source model, or with a port's oracle, and return the result of each check.

    Args:
        gguf: The file, or the first of its shards, whoever made it.
        source: The source model's folder or hub id.
        port: A port whose oracle stands in for the source, so that no weights are needed.
        lora: A GGUF adapter to run on top of the file.
        adapter: The PEFT adapter that `lora`, or a merged file, came from.
        mmproj: The model's projector, to verify too.
        reporter: Gets the progress and the warnings.
    """
    chosen = Options(**options)
    for path in (gguf, lora, mmproj, chosen.corpus):
        if path is not None and not Path(path).is_file():
            raise InputError(f"There is no file {path}. Check the path.")
    if source is None and port is None:
        raise InputError("Say what to compare with: --source SOURCE, or --port PORT.")
    if chosen.subfolder and source is None:
        raise InputError("--subfolder is a folder of --source. Give that too, or leave it out.")
    if (lora and not adapter) or (adapter and source is None):
        raise InputError("To verify an adapter, give --source BASE, --lora FILE and --adapter DIR.")
    if chosen.max_kl is not None and not chosen.max_kl >= 0:
        raise InputError(f"--max-kl is {chosen.max_kl}. Give a number that is not negative.")
    opened = None if port is None else open_port(port)
    if source is not None:
        context = new_context(resolve_target(source, chosen), chosen, reporter)
        opened = opened or context.target.port
        architecture = chosen.architecture or (opened and opened.settings.architecture)
        context = context.with_options(wrapper=opened and opened.wrapper, architecture=architecture)
        reference = source_reference(context, adapter, bool(lora))
    else:
        assert opened
        reference = _port_reference(opened, chosen.corpus)
    report = verify_file(
        Path(gguf),
        open_runtime(chosen.runtime, reporter, device=chosen.device),
        reference,
        chosen,
        lora=Path(lora) if lora else None,
        projector=Path(mmproj) if mmproj else None,
        published=opened.settings.published if opened else None,
    )
    return replace(report, strict=chosen.strict)


def source_reference(context: ConversionContext, adapter: PathLike | None = None, on_top: bool = False) -> Reference:
    """Read the context's source, and return it as a reference. An adapter is merged, unless it runs `on_top`."""
    findings = context.findings
    context.reporter.step(f"Reading {context.target.source.label}")
    adapter_source = open_source(adapter) if adapter else context.target.merged
    peft = read_adapter(adapter_source, findings) if adapter_source else None
    checkpoint = read_checkpoint(replace(context, adapter_to_merge=peft), must_convert=False)
    if checkpoint.unrecognised:
        findings.refuse(checkpoint.unrecognised)
    findings.raise_problems()
    context = replace(
        context, source=checkpoint, checkpoint=checkpoint, tree=ensure_tree(context.commit, context.reporter)
    )
    return from_source(context, peft) if on_top else from_source(replace(context, adapter_to_merge=peft))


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
