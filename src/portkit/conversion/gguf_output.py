"""Writes the output of a conversion whose source is a GGUF."""

from dataclasses import replace
from typing import TYPE_CHECKING

from portkit.checks import Findings
from portkit.conversion.artifact import Artifact, Shard
from portkit.conversion.context import ConversionContext
from portkit.conversion.gguf_input import joined_header, split_header
from portkit.conversion.manifest import Quantizer
from portkit.conversion.outtypes import COPY
from portkit.conversion.write import reporting_worker, with_quantize_settings
from portkit.errors import InputError
from portkit.gguf_file import assembling
from portkit.gguf_file.header import shard_names
from portkit.gguf_file.model import GgufModel
from portkit.options import Options
from portkit.runtime import planner
from portkit.runtime.build import build_planner, ggml_library
from portkit.system import worker
from portkit.system.machine import require_disk
from portkit.system.workspace import workspace
from portkit.upstream.tree import pin
from portkit.wrappers.job import PART
from portkit.wrappers.quantizer_options import check_imatrix, check_patterns

if TYPE_CHECKING:
    from portkit.conversion import requantizing
else:
    requantizing = worker.module("portkit.conversion.requantizing")


def _check_options(model: GgufModel, options: Options) -> None:
    findings, matrices = Findings(), [name for name, (_, tensor) in model.tensors.items() if tensor.shape[1:]]
    check_patterns(matrices, options.tensor_types, findings)
    if options.imatrix:
        check_imatrix(matrices, model.header.count("nextn_predict_layers"), options.imatrix, findings)
    findings.raise_problems()


def write_from_gguf(context: ConversionContext, artifact: Artifact, last: bool = False) -> Artifact:
    """Write the artifact's files into its workspace. Its `consumed` has the faults of the tensors that differ.

    `last` says that no other worker job is expected.
    """
    model, options, library = context.checkpoint.gguf, context.options, None
    assert model
    header, findings = joined_header(model), context.findings.branch()
    with workspace() as scratch:
        if artifact.outtype != COPY:
            _check_options(model, options)
            artifact, settings = with_quantize_settings(artifact, context, scratch)
            programs, artifact = build_planner(context.reporter), replace(artifact, quantizer=Quantizer(commit=pin()))
            (header,), library = planner.plan(programs, [header], settings, scratch), ggml_library(programs)
        headers = split_header(header, options.upstream_args)
        parsed = list(map(assembling.parse, headers))
        require_disk(artifact.folder, sum(each.padded_end for each in parsed))
        paths = [artifact.folder / (name + PART) for name in shard_names(artifact.destination.name, len(headers))]
        assembling.write_headers(headers, paths)
        planned = dict(zip(paths, parsed, strict=True))
        with reporting_worker(context, "Writing and comparing" if options.verify else "Writing", last) as writer:
            arguments = (model, planned, scratch, library, options.verify, bool(options.imatrix))
            scans, faults = writer.run(requantizing.write_tensors, *arguments)
    shards = tuple(Shard(path, scans[path]) for path in paths)
    findings.ran("values")
    if faulty := next((tensor for shard in shards for tensor in shard.scan.not_finite), None):
        cause = (
            "is too large for that type. Choose another"
            if faulty.type != model.tensors[faulty.name][1].type
            else "is not finite. Convert or download it again"
        )
        raise InputError(f"A value of {faulty.name} ({faulty.type}) in {model.first.name} {cause}.")
    names = tuple(tensor.name for each in parsed for tensor in each.tensors)
    return replace(artifact, shards=shards, tensors=names, consumed=faults, checks=findings.checks)
