"""`portkit.convert`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from portkit import worker
from portkit.checkpoint import Checkpoint
from portkit.checkpoint.hub import listing
from portkit.checkpoint.quantization import lossless_type
from portkit.checkpoint.read import read_adapter
from portkit.checkpoint.source import open_source
from portkit.conversion import pipeline
from portkit.conversion.hashing import Input
from portkit.conversion.merge import merge
from portkit.conversion.quantize import CONVERTER_TYPES, check_type
from portkit.errors import InputError
from portkit.events import SILENT, Reporter
from portkit.findings import Findings
from portkit.intake.options import Options, PathLike
from portkit.intake.targets import Target, read_target, resolve
from portkit.patching.registry import all_patches, check_names
from portkit.system.workspace import workspace
from portkit.upstream.runtime import open_runtime
from portkit.upstream.sync import ensure
from portkit.upstream.tree import full_commit, pin
from portkit.verification.evaluation import Trial
from portkit.verification.examine import examine
from portkit.verification.report import NOT_RUN, Report, VerificationFailed
from portkit.verification.standards import from_source


def convert(
    target: PathLike,
    *,
    outtype: str | None = None,
    outfile: PathLike | None = None,
    model_name: str | None = None,
    source: PathLike | None = None,
    revision: str | None = None,
    upstream: str | None = None,
    without: Iterable[str] = (),
    skip_checks: Iterable[str] = (),
    merge_lora: PathLike | None = None,
    imatrix: PathLike | None = None,
    pre_tokenizer: str | None = None,
    trust_remote_code: bool = False,
    verify: bool = False,
    max_kl: float | None = None,
    runtime: PathLike | None = None,
    upstream_args: Iterable[str] = (),
    reporter: Reporter = SILENT,
) -> pipeline.Conversion:
    """Write a GGUF from a port, a checkpoint folder or a hub id. The arguments are those of `portkit convert`."""
    options = Options(
        outtype=outtype,
        outfile=None if outfile is None else os.fspath(outfile),
        model_name=model_name,
        upstream=upstream,
        without=tuple(without),
        skip_checks=tuple(skip_checks),
        pre_tokenizer=pre_tokenizer,
        trust_remote_code=trust_remote_code,
        imatrix=Path(imatrix) if imatrix else None,
        runtime=runtime,
        max_kl=max_kl,
        upstream_args=tuple(upstream_args),
    )
    return convert_target(resolve(target, source, revision), options, reporter, merge_lora=merge_lora, verify=verify)


def convert_target(
    target: Target, options: Options, reporter: Reporter, *, merge_lora: PathLike | None = None, verify: bool = False
) -> pipeline.Conversion:
    options = target.with_defaults(options.settled())
    findings, commit = Findings(options.skip_checks, reporter), full_commit(options.upstream)
    check_names(options.without, all_patches(options.wrapper))
    outtype = options.outtype or "auto"
    if outtype not in CONVERTER_TYPES or options.imatrix:
        check_type(outtype, options.imatrix, ensure(pin(), reporter))
    remote = options.has("--remote")
    if remote and (not target.source.repo or target.source.revision != listing(target.source.repo, None)[0]):
        raise InputError("Upstream's --remote reads the main branch of a hub id. Give one, with no other revision.")
    if verify and (remote or options.has("--mmproj") or options.has("--vocab-only")):
        raise InputError("--verify needs a whole language model and its weights. Leave it out.")
    with workspace() as scratch:
        reporter.step(f"Reading {target.source.label}")
        adapter = read_adapter(open_source(merge_lora), findings) if merge_lora else None
        checkpoint = read_target(target, options, findings, hollow=scratch if remote else None, adapter=adapter)
        findings.raise_problems()
        inputs = [Input(target.source, checkpoint.files | ({} if checkpoint.hollow else checkpoint.weights))]
        inputs += [Input(adapter.source, adapter.files)] if adapter else []
        tree = ensure(commit, reporter)
        trial = (
            Trial(open_runtime(options.runtime, reporter), options.trust_remote_code, options.max_kl)
            if verify
            else None
        )

        def prove(gguf: Path) -> Report:
            assert trial is not None
            report = examine(gguf, trial, from_source(checkpoint, adapter, trial))
            if not report.passed:
                raise VerificationFailed(report)
            if not report.complete:
                findings.warn(f"The file is not fully verified. {report.summary(NOT_RUN)}")
            return report

        def run(converted: Checkpoint, options: Options, stem: str) -> pipeline.Conversion:
            request = pipeline.Request(
                converted, options, findings, commit, tree, target.name, stem, tuple(inputs), prove if verify else None
            )
            return pipeline.run(request)

        if not adapter:
            return run(checkpoint, options, target.file_stem)
        if outtype == "auto":  # the merged weights are float32, and must not sway upstream's choice
            options = replace(options, outtype="bf16" if lossless_type(checkpoint) == "bf16" else "f16")
        with merge(checkpoint, adapter, options, findings, tree) as merged:
            return run(merged, options, f"{target.file_stem}-merged")


def supported_models(options: Options, reporter: Reporter) -> list[str]:
    tree = ensure(full_commit(options.upstream), reporter)
    names: list[str] = worker.run("portkit.wrappers.vendor:supported_models", tree=tree, last=options.single_use)
    return names
