"""Measures the KL of several ways to round a model, in one pass over its weights and with no file. For workers only."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from portkit.fitting import running
from portkit.fitting.inputs import Encoding, JobInputs, Tokens
from portkit.fitting.matching import find_rows, hash_matrix
from portkit.fitting.weights import Rounded, Weight, decode, encode
from portkit.reference import modeling
from portkit.reference.structure import OnLookup


def measure_kl(inputs: JobInputs, passages: Tokens, encodings: Sequence[Encoding], label: str) -> list[float]:
    """Return the mean KL from the exact model with each encoding. It is infinite where the logits aren't finite."""
    streams, exact = [None, *encodings], dict[int, Any]()  # each passage runs exactly, and then with each encoding

    def compute(weight: Weight, waiting: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        encoded = dict[tuple[Any, ...], Rounded]()  # so that a tensor is encoded once for each type
        for call, values in waiting.items():
            if not (encoding := streams[call % len(streams)]):
                yield call, weight.multiply(values)
                continue
            parts = []
            for batch in weight.batches(encoding):
                kind = encoding.types[batch.tensor]
                if (key := (batch.tensor, batch.matrix, int(batch.rows[0]), kind, encoding.stored)) not in encoded:
                    encoded[key] = weight.stored_part(batch, encoding) or encode(batch, weight.rows(batch), encoding)
                parts.append(encoded[key])
            yield call, weight.multiply_rounded(values, parts, rounds_inputs=True)

    def predict(model: Any, number: int, encoding: Encoding | None) -> float:
        with OnLookup(partial(round_lookup, inputs, encoding)):
            logits = modeling.outputs(model, input_ids=torch.tensor([passages[number]]))[0]
        predicted = logits[running.unscored(len(logits)) :].log_softmax(-1)
        if not encoding:
            exact[number] = predicted
        expected = exact.pop(number) if encoding is streams[-1] else exact[number]
        pairs = zip(expected.split(16), predicted.split(16), strict=True)
        kl = sum(float((one.exp() * (one - other)).where(one > -math.inf, 0).sum()) for one, other in pairs)
        return kl / len(predicted) if math.isfinite(kl) else math.inf

    progress = running.Progress(label, inputs.layout.depth)
    with running.loaded(inputs) as model:
        calls = [partial(predict, model, number, each) for number in range(len(passages)) for each in streams]
        kls = running.run(inputs, calls, compute, progress)
    progress.finish_pass()
    return [max(0, sum(kls[stream :: len(streams)]) / len(passages)) for stream in range(1, len(streams))]


def round_lookup(inputs: JobInputs, encoding: Encoding | None, rows: Any) -> Any:
    """Return rows of an embedding table as the encoding rounds them."""
    if not encoding:
        return rows
    names = [name for name in inputs.layout.tables(rows.shape[1]) if name in encoding.types]
    hashes, repeats = hash_matrix([(slice(0, len(rows)), rows)], False)[0].unique(return_inverse=True)
    distinct = rows.new_empty(len(hashes), rows.shape[1]).index_copy_(0, repeats, rows)
    for placement in find_rows(inputs.layout, names, hashes):
        distinct[placement.sources] = decode(encode(placement, distinct[placement.sources], encoding))
    return distinct[repeats]
