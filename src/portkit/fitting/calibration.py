"""Prepares what every calibration step needs: the model's layout, the text's tokens, and a folder to resume from."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion import lossless, write
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.gguf_input import joined_header
from portkit.conversion.port import wrapper_files
from portkit.errors import list_some
from portkit.fitting.calibration_text import DEFAULT_TEXT, calibration_text, too_short
from portkit.fitting.inputs import Encoding, JobInputs
from portkit.fitting.layout import Layout, layer_of
from portkit.fitting.passages import Schedule
from portkit.gguf_file import assembling
from portkit.gguf_file.header import Header
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import write_header
from portkit.runtime import planner
from portkit.runtime.binaries import open_runtime
from portkit.runtime.build import build_planner, ggml_library
from portkit.runtime.engine import Passages, Unsupported
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.system import worker
from portkit.system.fingerprint import fingerprint, hash_inputs
from portkit.system.machine import usable_memory
from portkit.system.resuming import has_progress, remembered, resume_folder
from portkit.system.worker import Worker
from portkit.system.workspace import workspace
from portkit.wrappers.job import TooLarge

if TYPE_CHECKING:
    from portkit.fitting import matching, running, sampling
else:
    matching = worker.module("portkit.fitting.matching")
    running = worker.module("portkit.fitting.running")
    sampling = worker.module("portkit.fitting.sampling")

PROMPT = 8  # tokens of the text that a sampled passage begins with
MOST_UNMATCHED = 0.05  # of the layers' quantized weights


@dataclass(frozen=True)
class Calibration:
    inputs: JobInputs
    scratch: Path
    programs: Path  # the planner's folder
    text: str
    schedule: Schedule
    unmatched: tuple[str, ...] = ()  # the layers' quantized tensors that the reference has no product for
    no_reference: str | None = None  # why the model can't be calibrated in transformers

    @property
    def layout(self) -> Layout:
        return self.inputs.layout

    def plan(self, settings: QuantizeSettings) -> tuple[list[Header], Encoding]:
        """Return the headers that llama-quantize would write with these settings, and how it would round."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        headers = list(map(assembling.parse, planner.plan(self.programs, self.layout.headers, settings, folder)))
        types = {each.name: each.type for header in headers for each in header.tensors}
        return headers, self.encoding(types, folder)

    def encoding(self, types: dict[str, str], importances: Path) -> Encoding:
        lossless = self.layout.tensors
        rounded = {name: kind for name, kind in types.items() if tensor_type(kind).block > 1}
        rounded = {name: kind for name, kind in rounded.items() if kind != lossless[name].type}
        return Encoding(rounded, importances, ggml_library(self.programs))


def calibration_worker(context: ConversionContext, step: str) -> Worker:
    """Announce a step, and return a worker whose jobs report their progress."""
    (reporter := context.reporter).step(step)
    return context.worker(lambda kind, value: reporter.log(value) if kind == "log" else reporter.progress(*value))


@contextmanager
def prepare_calibration(context: ConversionContext, outputs: list[Artifact]) -> Iterator[Calibration]:
    """Yield the calibration. Its files go beside the outputs, because the system's temporary folder is often small."""
    options, text = context.options, calibration_text(context)
    with workspace(parent := outputs[0].folder) as scratch:
        layout = Layout(_index_weights(context, scratch), scratch)
        shapes = sorted((name, tensor.shape) for name, tensor in layout.tensors.items())
        choices = (
            options.calibration_tokens,
            options.pre_tokenizer,
            options.without,
            options.imatrix,
            options.type_flags,
        )
        key = fingerprint(context.origins(), context.commit, shapes, text, choices, wrapper_files(options.wrapper))
        job = hash_inputs([each.destination.name for each in outputs])
        with resume_folder(parent, job, key, lambda error: isinstance(error, TooLarge)) as folder:
            if has_progress(folder):
                context.reporter.step(f"Resuming from {folder.name}")
            schedule = Schedule(layout, options.calibration not in (None, DEFAULT_TEXT), options.calibration_tokens)
            inputs = JobInputs(context.checkpoint, options.trust_remote_code, layout, folder)
            yield _with_passages(context, Calibration(inputs, scratch, build_planner(context.reporter), text, schedule))


def _index_weights(context: ConversionContext, folder: Path) -> list[bytes]:
    """Return the lossless model's headers, and save the hashes by which its matrices are found in transformers."""
    if model := context.checkpoint.gguf:
        return [joined_header(model)]
    options, outtype = context.options, lossless_type(context.checkpoint)
    plain = replace(context, options=options.without_type_flags(), largest_file=None)
    write.dry_run(write.with_separate_findings(plain), outtype)  # refuse a bad checkpoint before the long work
    record = worker.bound(matching.record_hashes, folder, context.checkpoint.tensors)
    return lossless.consume(plain, outtype, options.pre_tokenizer, record, "Indexing the weights", context.target.name)


def _with_passages(context: ConversionContext, calibration: Calibration) -> Calibration:
    """Tokenize the text as llama-imatrix would, and find out whether transformers can run the model."""
    layout, length, vocabulary = (
        calibration.layout,
        calibration.schedule.length,
        calibration.scratch / "vocabulary.gguf",
    )
    try:
        probe = open_runtime(context.options.runtime, context.reporter).engine(calibration.scratch).probe()
    except Unsupported as error:
        return replace(calibration, no_reference=str(error))
    write_header(vocabulary, layout.header, [])
    specials, (ids,) = probe.tokenize(vocabulary, [calibration.text])
    if len(ids := ids if specials.bos is None else [specials.bos, *ids]) < 2 * length:
        raise too_short(len(ids), length)
    if context.checkpoint.gguf:
        return replace(calibration, no_reference="The source is a GGUF, and transformers needs a checkpoint.")
    passages = Passages.cut(ids, specials.bos, length, len(ids)).inputs
    surveyor = calibration_worker(context, "Loading the source in transformers")
    if isinstance(survey := surveyor.run(running.survey, calibration.inputs, passages[0][:PROMPT]), str):
        return replace(calibration, no_reference=survey)
    quantized = calibration.plan(QuantizeSettings("q8_0"))[1].types
    in_layers = [name for name in quantized if (layer := layer_of(name)) is not None and layer < layout.depth]
    unmatched = tuple(name for name in in_layers if name not in survey.found)
    if sum(map(layout.count, unmatched)) > MOST_UNMATCHED * sum(map(layout.count, in_layers)):
        return replace(
            calibration, no_reference=f"transformers has no matrix with the values of {list_some(unmatched)}."
        )
    # A resumed run keeps the first run's view of the machine, and so its choice of passages.
    flops, memory = remembered(calibration.inputs.folder / ".machine", lambda: (survey.flops, usable_memory()))
    schedule = replace(calibration.schedule, passages=passages, flops=flops, memory=memory)
    wanted, can_sample = schedule.wanted or 0, survey.generates and not schedule.is_users_text
    if context.options.uses_gptq:
        schedule.require_memory_for_gptq(wanted if can_sample else min(wanted, len(ids)))
    if wanted > len(ids) and not can_sample:
        context.findings.warn(f"The calibration text has only {len(ids):,} tokens, and all of them are used.")
    elif wanted > len(ids):
        lacking = wanted // length - len(schedule.others)
        starts = (number * (len(ids) - PROMPT) // lacking for number in range(lacking))
        prompts = Passages([ids[start : start + PROMPT] for start in starts], specials.bos, 0).inputs
        sampler = calibration_worker(context, "Sampling calibration text")
        schedule = replace(schedule, sampled=sampler.run(sampling.sample, calibration.inputs, prompts, length))
    return replace(calibration, schedule=schedule, unmatched=unmatched)
