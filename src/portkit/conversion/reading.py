"""The first stage: settles a request's choices, reads its source, and refuses what is wrong with either."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.listing import listing
from portkit.checkpoint.model_files import model_files
from portkit.checkpoint.read import read_adapter
from portkit.conversion.hashing import Input, identities
from portkit.conversion.held import with_port
from portkit.conversion.outtypes import (
    ADAPTER_TYPES,
    by_converter,
    check_guidance,
    check_type,
    is_size,
    measures_matrix,
)
from portkit.conversion.request import Request
from portkit.errors import InputError
from portkit.events import Reporter
from portkit.findings import Findings
from portkit.intake.adapters import read_with_base
from portkit.intake.options import Asked, Options
from portkit.intake.targets import read_target
from portkit.patching.registry import all_patches, check_names
from portkit.upstream.runtime import open_runtime
from portkit.upstream.sync import ensure
from portkit.upstream.tree import full_commit, location


@dataclass(frozen=True)
class Reading:
    """What every later stage works from."""

    request: Request  # with its options settled
    findings: Findings
    commit: str
    tree: Path
    source: Checkpoint  # as the user gave it
    merging: Adapter | None
    checkpoint: Checkpoint  # what upstream gets: the source, or the result of the merge
    inputs: tuple[Input, ...]  # the source's files, and then the adapter's
    adapted: dict[str, bool] = field(
        default_factory=dict
    )  # whether the runtime adapts each kind of the base's matrices
    measured_matrix: bool = False  # the importance matrix is this run's own, and is published with the output
    shared: Path | None = None  # a folder in which several proofs share what transformers computes

    fingerprint: str | None = None  # set in a release, where it goes into the manifest

    def with_options(self, **changes: Any) -> "Reading":
        return replace(self, request=replace(self.request, options=replace(self.options, **changes)))

    @property
    def options(self) -> Options:
        return self.request.options

    @property
    def reporter(self) -> Reporter:
        return self.findings.reporter


def ask(options: Options, reporter: Reporter, adapter: bool = False) -> Asked:
    if not options.upstream_args:
        return Asked()
    tree = ensure(full_commit(options.upstream), reporter)
    asked: Asked = worker.run("portkit.wrappers.arguments:parse", options.upstream_args, adapter, tree=tree)
    return asked


def read(request: Request, scratch: Path, reporter: Reporter) -> Reading:
    target, options = request.target, with_port(request)
    findings, commit = Findings(options.skip_checks, reporter), full_commit(options.upstream)
    worker.prepare(location(commit))
    check_names(options.without, all_patches(options.wrapper))
    options = replace(options, outtype=options.outtype or ("f32" if request.base else "auto"))
    for outtype in (str(options.outtype), *request.more_types):
        if request.base and outtype not in ADAPTER_TYPES:
            raise InputError(f"{outtype} is not a type for adapters. --outtype takes: {', '.join(ADAPTER_TYPES)}.")
        check_type(outtype, reporter)
    options = replace(options, asked=ask(options, reporter, bool(request.base)))
    _check_asked(request, options.asked)
    check_guidance((str(options.outtype), *request.more_types), options)
    if options.stream:
        _check_stream(replace(request, options=options))

    reporter.step(f"Reading {target.source.label}")
    seen = identities(target.source, request.merge)
    merging = read_adapter(request.merge, findings) if request.merge else None
    if request.base:
        checkpoint = read_with_base(target.source, request.base, options, findings)
    else:
        hollow, stream = scratch if "remote" in options.asked else None, scratch if options.stream else None
        checkpoint = read_target(target, options, findings, hollow=hollow, stream=stream, adapter=merging)
    findings.raise_problems()
    inputs = [Input(checkpoint.source, model_files(checkpoint), seen, checkpoint.streamed)]
    inputs += [Input(adapter.source, adapter.files, seen) for adapter in (merging, checkpoint.adapter) if adapter]
    tree = ensure(commit, reporter)
    if request.proves:
        open_runtime(options.runtime, reporter)  # if it can't be had, say so before the long work
    request = replace(request, options=options)
    return Reading(request, findings, commit, tree, checkpoint, merging, checkpoint, tuple(inputs))


def _check_stream(request: Request) -> None:
    options, source = request.options, request.target.source
    if not source.repo:
        raise InputError(f"--stream is for hub ids, and {source.label} is a folder. Leave it out.")
    needing = {
        "Verifying": request.proves,
        "Measuring an importance matrix": measures_matrix(request.outtypes, options),
        "--fit": any(map(is_size, request.outtypes)) and not options.plan,
        "Another llama-quantize": options.runtime and not all(by_converter(each, options) for each in request.outtypes),
        str(flag := options.asked.flag("use_temp_file", "remote")): flag,
    }
    if what := next(filter(needing.get, needing), None):
        raise InputError(f"{what} needs the weights or a copy of them, and --stream stores none. Leave one out.")


def _check_asked(request: Request, asked: Asked) -> None:
    source = request.target.source
    if asked.flag("base", "base_model_id"):
        raise InputError("Give the base with portkit's own --base, before the `--`. It takes a hub id too.")
    if "remote" in asked and (not source.repo or source.subfolder or source.revision != listing(source.repo, None)[0]):
        raise InputError(
            "Upstream's --remote reads the main branch of a hub id. Give one, with no revision or subfolder."
        )
    if request.strict and "dry_run" in asked:
        raise InputError("With --dry-run there is no file for --strict to prove. Leave one out.")
    if request.proves and (flag := asked.flag("vocab_only", "mmproj", "remote")):
        ours = "--verify" if request.verify else "--strict"
        raise InputError(
            f"{ours} needs a whole language model and its weights, and with {flag} there is none. Leave one out."
        )
