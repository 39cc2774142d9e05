"""Quantizes a finished lossless file with llama-quantize, where portkit's own writer can't give the right bytes."""

from dataclasses import replace
from functools import partial

from portkit.conversion.artifact import Artifact, Shard, link_shards
from portkit.conversion.context import ConversionContext
from portkit.conversion.manifest import Quantizer
from portkit.conversion.outtypes import is_converter_type
from portkit.gguf_file.header import shard_names
from portkit.gguf_file.scan import scan
from portkit.runtime.binaries import Runtime, open_runtime
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.system.files import links_folder
from portkit.system.machine import file_sha256
from portkit.system.workspace import workspace
from portkit.upstream.tree import pin
from portkit.wrappers.job import PART


def takes_two_steps(context: ConversionContext, outtype: str) -> bool:
    """Return whether llama-quantize has to run. The writer quantizes as the pinned one does, a tensor at a time."""
    other_build = context.options.runtime or context.locked.quantizer not in (None, pin())
    other_build = other_build and not context.options.uses_gptq  # only the writer takes GPTQ's blocks
    flag = context.flags.first("dry_run", "vocab_only", "use_temp_file", "bigendian")
    return not is_converter_type(outtype, context.options) and bool(other_build or flag)


def quantizer_runtime(context: ConversionContext) -> Runtime:
    return open_runtime(context.options.runtime, context.reporter, context.locked.quantizer)


def run_llama_quantize(context: ConversionContext, artifact: Artifact, settings: QuantizeSettings) -> Artifact:
    """Replace the artifact's lossless shards with quantized ones."""
    runtime, names = quantizer_runtime(context), partial(shard_names, count=len(artifact.shards))
    results = [artifact.folder / (name + PART) for name in names(artifact.destination.name)]
    with workspace(links_folder(artifact.folder)) as links:
        (links / "in").mkdir()
        first = link_shards(artifact.shards, links / "in")
        version = runtime.quantize(first, artifact.folder / "quantized.gguf", settings, links, bool(results[1:]))
    for shard in artifact.shards:
        shard.path.unlink()
    for name, result in zip(names("quantized.gguf"), results, strict=True):  # llama-quantize names shards itself
        (artifact.folder / name).replace(result)
    binary = runtime.program("llama-quantize")
    quantizer = (
        Quantizer(commit=runtime.commit) if runtime.commit else Quantizer(version=version, sha256=file_sha256(binary))
    )
    return replace(artifact, shards=tuple(Shard(path, scan(path)) for path in results), quantizer=quantizer)
