"""Rounds a whole model with GPTQ, one matrix at a time, in the order of their use. For workers only.

Each batch of the text runs twice: through the exact model, and through the matrices that are rounded so far. A matrix
is rounded so that, on the second run's inputs, it gives the first run's outputs. That corrects earlier errors too.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from portkit.fitting import running
from portkit.fitting.hessians import InputStatistics
from portkit.fitting.inputs import Encoding, JobInputs, Tokens
from portkit.fitting.layout import HEADS
from portkit.fitting.matching import Placement
from portkit.fitting.streams import Stream, run_layer
from portkit.fitting.trials import round_lookup
from portkit.fitting.weights import Rounded, Weight, decode, encode
from portkit.gguf_file.types import tensor_type
from portkit.quantization.gptq import Feedback, round_rows
from portkit.quantization.grids import GRIDS
from portkit.quantization.row_errors import RowErrors
from portkit.quantization.stored_blocks import StoredBlocks
from portkit.reference.structure import OnLookup, wrap_layers
from portkit.upstream.quirks import matrix_kind

WRITE_TO_RESIDUAL = ("attn_output", "ffn_down", "ssm_out")
STRENGTHS = (1, 0.5, 0)  # of the correction, for rows that it would take too far from the source


def round_model(inputs: JobInputs, passages: Tokens, encoding: Encoding) -> None:
    """Store the blocks of every matrix that GPTQ can round in the encoding's folder. Those that are there are kept."""
    assert encoding.stored
    batches = running.batches(passages, min(running.CALL_TOKENS, len(passages) * len(passages[0]) // 2))
    streams = [Stream.resume(encoding.stored / f"stream-{call}.npz") for call in range(2 * len(batches))]
    progress = running.Progress(
        "Rounding with GPTQ", inputs.layout.depth, skipped=min(each.skipped for each in streams)
    )

    def run_call(model: Any, call: int) -> None:  # an even call is exact, and the next one has the same tokens
        with streams[call].in_this_thread(), OnLookup(partial(round_lookup, inputs, encoding if call % 2 else None)):
            running.run_to_the_head(model, batches[call // 2])

    with running.loaded(inputs) as model:
        wrap_layers(model, run_layer)
        calls = [partial(run_call, model, call) for call in range(len(streams))]
        running.run(inputs, calls, _Rounder(encoding, streams).compute, progress)
    progress.finish_pass()


@dataclass
class _Rounder:
    encoding: Encoding
    streams: list[Stream]
    statistics: InputStatistics | None = None  # of the last matrix, which the next one may share

    def compute(self, weight: Weight, waiting: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        encoding, parts = self.encoding, list[Rounded]()
        writes = any(matrix_kind(each.tensor) in WRITE_TO_RESIDUAL for each in weight.placements)
        for batch in weight.batches(encoding) if any(call % 2 for call in waiting) else ():
            # A tied head is the embedding table too, whose rows are used one at a time.
            if tensor_type(encoding.types[batch.tensor]).takes_gptq and batch.tensor != HEADS[1]:
                parts.append(weight.stored_part(batch, encoding) or self._round(weight, batch, waiting, writes))
            elif not weight.is_head:
                parts.append(encode(batch, weight.rows(batch), encoding))
        while waiting:
            values = waiting.pop(call := next(iter(waiting)))
            if weight.is_head:
                yield call, None
                continue
            result = weight.multiply_rounded(values, parts) if call % 2 else weight.multiply(values)
            if writes:
                self.streams[call].add(result)
            yield call, result

    def _statistics_of(self, batch: Placement, waiting: dict[int, Any]) -> InputStatistics:
        calls = [call for call in waiting if call % 2]
        rounded, exact = ([waiting.get(call - before, ()) for call in calls] for before in (0, 1))
        if not self.statistics or not self.statistics.is_of(rounded, batch.columns):
            # The two runs may send different tokens to an expert.
            is_paired = "exps" not in batch.tensor and list(map(len, exact)) == list(map(len, rounded))
            self.statistics = InputStatistics(rounded, exact if is_paired else [], batch.columns)
        return self.statistics

    def _residual_errors(self, weight: Weight, batch: Placement, waiting: dict[int, Any]) -> list[Callable[[], Any]]:
        """Return the error of the residual stream in each batch of the text, if the weight's outputs join it."""
        if not all(self.streams[call].is_known_sum(len(values), weight.height) for call, values in waiting.items()):
            return []
        return [
            partial(self.streams[call - 1].minus, self.streams[call], batch.sources) for call in waiting if call % 2
        ]

    def _round(self, weight: Weight, batch: Placement, waiting: dict[int, Any], writes: bool) -> Rounded:
        statistics, rows, part = self._statistics_of(batch, waiting), weight.rows(batch), None
        with suppress(torch.linalg.LinAlgError):  # the inputs aren't finite
            feedback = statistics.feedback(GRIDS[self.encoding.types[batch.tensor]].group)
            errors = self._residual_errors(weight, batch, waiting) if writes else []
            part = self._within_bounds(batch, rows, statistics.correction(rows, feedback, errors), feedback)
        part = part or encode(batch, rows, self.encoding)
        assert self.encoding.stored
        StoredBlocks(self.encoding.stored / batch.tensor).save(batch.matrix, batch.rows, part.blocks)
        return part

    def _within_bounds(self, batch: Placement, rows: Any, correction: Any, feedback: Feedback) -> Rounded | None:
        """Round the rows, no further from the source than `verify` allows any file with an imatrix to be."""
        kind, again = self.encoding.types[batch.tensor], np.arange(len(rows))
        blocks = np.empty((len(rows), rows.shape[1] // tensor_type(kind).block * tensor_type(kind).block_bytes), "u1")
        part = Rounded(batch, kind, blocks, self.encoding.library)
        for strength in (*STRENGTHS, None):
            if strength is None:
                blocks[again] = encode(batch, rows[again], self.encoding).blocks
            else:
                targets = rows[again].to(correction.device).add_(correction[again], alpha=strength)
                blocks[again] = round_rows(targets, feedback, kind)
            wrong = (errors := RowErrors(kind, guided=True)).add(decode(part).numpy(), rows.numpy())
            if not errors.fault:
                return part
            errors.wrong = 0  # what is left is a fault of all the rows together
            again = np.arange(len(rows)) if errors.fault else wrong
        return None
