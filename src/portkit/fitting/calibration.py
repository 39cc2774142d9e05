"""Prepares what every calibration step needs: the model's layout, the text's tokens, and how many of them to use."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion import lossless, write
from portkit.conversion.context import ConversionContext
from portkit.conversion.port import wrapper_files
from portkit.errors import InputError, format_size, list_some
from portkit.fitting.calibration_text import DEFAULT_TEXT, PASSAGE, calibration_text, too_short
from portkit.fitting.inputs import Encoding, JobInputs, Tokens
from portkit.fitting.layout import Layout, layer_of, parse_headers
from portkit.gguf_file.header import Header
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import write_header
from portkit.runtime import planner
from portkit.runtime.binaries import open_runtime
from portkit.runtime.build import build_planner, ggml_library
from portkit.runtime.engine import Passages, Unsupported
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.system import worker
from portkit.system.fingerprint import fingerprint
from portkit.system.machine import usable_memory
from portkit.system.resuming import resume_folder
from portkit.system.worker import Worker
from portkit.system.workspace import workspace
from portkit.wrappers.job import TooLarge

if TYPE_CHECKING:
    from portkit.fitting import matching, running, sampling
else:
    matching = worker.module("portkit.fitting.matching")
    running = worker.module("portkit.fitting.running")
    sampling = worker.module("portkit.fitting.sampling")

T = TypeVar("T")
# For each step: about how many seconds one forward pass over its tokens may take, and the fewest and the most tokens.
IMATRIX_BUDGET, FISHER_BUDGET = (90, 4096, 16384), (30, 2048, 6144)
TRIAL_BUDGET, GPTQ_BUDGET = (10, 1024, 1024), (600, 8192, 2**18)
SHORT_PASSAGE = 256  # tokens, for the gradients and the trials, which hold logits
PROMPT = 8  # tokens of the text that a sampled passage begins with
MOST_UNMATCHED = 0.05  # of the layers' quantized weights


@dataclass(frozen=True)
class Calibration:
    inputs: JobInputs
    scratch: Path
    programs: Path  # the planner's folder
    text: str
    is_users_text: bool
    wanted_tokens: int | None  # --calibration-tokens
    passages: Tokens  # the whole text, unless there is no reference
    unmatched: tuple[str, ...] = ()  # the layers' quantized tensors that the reference has no product for
    no_reference: str | None = None  # why the model can't be calibrated in transformers
    tokens_per_second: float = 0

    @property
    def layout(self) -> Layout:
        return self.inputs.layout

    @property
    def length(self) -> int:
        return min(PASSAGE, self.layout.header.setting("context_length") or PASSAGE)

    def plan(self, settings: QuantizeSettings) -> tuple[list[Header], Encoding]:
        """Return the headers that llama-quantize would write with these settings, and how it would round."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        headers = parse_headers(planner.plan(self.programs, self.layout.headers, settings, folder))
        types = {each.name: each.type for header in headers for each in header.tensors}
        return headers, self.encoding(types, folder)

    def encoding(self, types: dict[str, str], importances: Path) -> Encoding:
        lossless = self.layout.tensors
        rounded = {name: kind for name, kind in types.items() if tensor_type(kind).block > 1}
        rounded = {name: kind for name, kind in rounded.items() if kind != lossless[name].type}
        return Encoding(rounded, importances, ggml_library(self.programs))

    def _affordable(self, seconds: float, fewest: int, most: int) -> int:
        return max(fewest, min(most, int(seconds * self.tokens_per_second)))

    @property
    def imatrix_tokens(self) -> int | None:
        """The number of tokens for the imatrix, or None for all of the text."""
        return self.wanted_tokens or (None if self.is_users_text else self._affordable(*IMATRIX_BUDGET))

    @property
    def for_imatrix(self) -> Tokens:
        return _spread(self.passages, max(2, self.imatrix_tokens // self.length) if self.imatrix_tokens else math.inf)

    @property
    def for_trials(self) -> Tokens:
        """Passages that neither the gradients nor GPTQ see."""
        return [each[:SHORT_PASSAGE] for each in self._split[0]]

    @property
    def for_gradients(self) -> Tokens:
        tokens = min(self.wanted_tokens or math.inf, self._affordable(*FISHER_BUDGET))
        return [each[:SHORT_PASSAGE] for each in _spread(self._split[1], tokens // min(self.length, SHORT_PASSAGE))]

    @property
    def for_gptq(self) -> Tokens:
        """As many passages as time and memory allow. GPTQ holds a layer's activations for all of them, twice."""
        layers = (each for layer, tensors in self.layout.by_layer.items() if layer is not None for each in tensors)
        widest = max((max(each.shape[-2:]) for each in layers), default=1)
        per_token = 8 * (2 * widest + 6 * (self.layout.header.setting("embedding_length") or widest))
        most = max(2 * self.length, (usable_memory() - 12 * widest**2) // per_token)
        passages = _spread(
            self._split[1], (self.wanted_tokens or min(most, self._affordable(*GPTQ_BUDGET))) // self.length
        )
        if (tokens := len(passages) * self.length) > most:
            raise InputError(
                f"GPTQ on {tokens:,} tokens needs {format_size(tokens * per_token + 12 * widest**2)} of memory, and "
                f"{format_size(usable_memory())} is free for it. Give --calibration-tokens {most} or fewer."
            )
        return passages

    @property
    def held_out(self) -> int:
        return self._affordable(*TRIAL_BUDGET) // min(self.length, SHORT_PASSAGE)

    @property
    def _split(self) -> tuple[Tokens, Tokens]:
        numbers = _spread(list(range(len(self.passages))), min(self.held_out, len(self.passages) // 4))
        return [self.passages[i] for i in numbers], [each for i, each in enumerate(self.passages) if i not in numbers]


def _spread(items: list[T], count: float) -> list[T]:
    """Return `count` evenly spaced items, but at least one and at most all."""
    count = int(max(1, min(count, len(items))))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def calibration_worker(context: ConversionContext, step: str) -> Worker:
    """Announce a step, and return a worker whose jobs report their progress."""
    (reporter := context.reporter).step(step)
    return context.worker(lambda kind, value: reporter.log(value) if kind == "log" else reporter.progress(*value))


@contextmanager
def prepare_calibration(context: ConversionContext, outtypes: tuple[str, ...], parent: Path) -> Iterator[Calibration]:
    """Yield the calibration. Its files go under `parent`, because the system's temporary folder is often small."""
    options, text = context.options, calibration_text(context)
    plain = replace(write.with_separate_findings(context), options=options.without_type_flags(), largest_file=None)
    write.dry_run(plain, outtype := lossless_type(context.checkpoint))  # refuse a bad checkpoint before the long work
    choices = (
        options.calibration_tokens,
        options.architecture,
        options.pre_tokenizer,
        options.without,
        options.imatrix,
    )
    key = fingerprint(context.origins(), context.commit, text, outtypes, choices, wrapper_files(options.wrapper))
    with resume_folder(parent, key, lambda error: isinstance(error, TooLarge)) as folder, workspace(parent) as scratch:
        if any(not each.name.startswith(".") for each in folder.iterdir()):
            context.reporter.step(f"Resuming from {folder.name}")
        record = worker.bound(matching.record_hashes, scratch, context.checkpoint.tensors)
        plain = replace(context, options=plain.options)
        layout = Layout(
            lossless.consume(
                plain, outtype, options.pre_tokenizer, record, "Indexing the weights", context.target.name
            ),
            scratch,
        )
        inputs = JobInputs(context.checkpoint, options.trust_remote_code, layout, folder)
        is_users = options.calibration not in (None, DEFAULT_TEXT)
        calibration = Calibration(
            inputs, scratch, build_planner(context.reporter), text, is_users, options.calibration_tokens, []
        )
        yield _with_passages(context, calibration)


def _with_passages(context: ConversionContext, calibration: Calibration) -> Calibration:
    """Tokenize the text as llama-imatrix would, and find out whether transformers can run the model."""
    layout, length, vocabulary = calibration.layout, calibration.length, calibration.scratch / "vocabulary.gguf"
    try:
        probe = open_runtime(context.options.runtime, context.reporter).engine(calibration.scratch).probe()
    except Unsupported as error:
        return replace(calibration, no_reference=str(error))
    write_header(vocabulary, layout.header, [])
    specials, (ids,) = probe.tokenize(vocabulary, [calibration.text])
    if len(ids := ids if specials.bos is None else [specials.bos, *ids]) < 2 * length:
        raise too_short(len(ids), length)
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
    speed = survey.flops / (2 * layout.active_weights)
    calibration = replace(calibration, passages=passages, unmatched=unmatched, tokens_per_second=speed)
    wanted = calibration.wanted_tokens or 0
    if wanted > len(ids) and (calibration.is_users_text or not survey.generates):
        context.findings.warn(f"The calibration text has only {len(ids):,} tokens, and all of them are used.")
    elif (lacking := wanted // length + calibration.held_out - len(passages)) > 0 and wanted > len(ids):
        starts = (number * (len(ids) - PROMPT) // lacking for number in range(lacking))
        prompts = Passages([ids[start : start + PROMPT] for start in starts], specials.bos, 0).inputs
        sampler = calibration_worker(context, "Sampling calibration text")
        return replace(
            calibration, passages=passages + sampler.run(sampling.sample, calibration.inputs, prompts, length)
        )
    return calibration
