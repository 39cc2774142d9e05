"""The stage that runs another llama-quantize than the pin's: the user's own, or that of an older lock."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from portkit.conversion.artifact import Artifact, Shard
from portkit.conversion.manifest import Quantizer
from portkit.conversion.reading import Reading
from portkit.conversion.write import check_values, quantizer_runtime, takes_two_steps, with_recipe
from portkit.gguf_file.header import shard_names
from portkit.gguf_file.scan import scan
from portkit.system.files import for_links, link
from portkit.system.machine import file_sha256
from portkit.system.processes import executable
from portkit.system.workspace import workspace
from portkit.upstream.planner import failure
from portkit.wrappers.job import PART

TOOL = "llama-quantize"


def link_finished(shards: Iterable[Shard], folder: Path) -> Path:
    """Give unfinished files their proper names in `folder`, by which llama.cpp finds shards. Returns the first."""
    first, *_ = [link(folder / shard.name, shard.path) for shard in shards]
    return first


def quantize(reading: Reading, artifact: Artifact) -> Artifact:
    """Replace the lossless shards with quantized ones."""
    if not artifact.shards or not takes_two_steps(artifact.outtype, reading.options):
        return artifact
    runtime, outtype = quantizer_runtime(reading), artifact.outtype.upper()

    def show(line: str) -> None:
        runtime.reporter.log(line)
        if match := re.search(r"\[ *(\d+)/ *(\d+)\]", line):
            runtime.reporter.progress(f"Quantizing to {outtype}", int(match[1]), int(match[2]), "tensors")

    names = partial(shard_names, count=len(artifact.shards))
    results = [artifact.folder / (name + PART) for name in names(artifact.destination.name)]
    flags = ["--allow-requantize", *(["--keep-split"] if results[1:] else [])]
    with workspace(for_links(artifact.folder)) as links:
        artifact, recipe = with_recipe(artifact, reading.options, links)
        flags += recipe.arguments(links)
        (links / "in").mkdir()
        first = link_finished(artifact.shards, links / "in")
        code, log = runtime.run(
            TOOL, *flags, first, artifact.folder / "quantized.gguf", recipe.mix, show=show, cwd=links
        )
    if code:
        raise failure(log)
    for shard in artifact.shards:
        shard.path.unlink()
    for name, result in zip(names("quantized.gguf"), results, strict=True):  # llama-quantize names shards itself
        (artifact.folder / name).replace(result)
    if runtime.commit:
        quantizer = Quantizer(commit=runtime.commit)
    else:
        built = re.search(r"(?:version:|build =) (.*)", log)
        quantizer = Quantizer(
            version=built[1].strip() if built else None, sha256=file_sha256(runtime.folder / executable(TOOL))
        )
    shards = tuple(Shard(path, scan(path)) for path in results)
    return check_values(reading, replace(artifact, shards=shards, quantizer=quantizer))
