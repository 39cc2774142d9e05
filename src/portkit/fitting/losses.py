"""Estimates the error of each tensor in each type, by quantizing a sample of its rows. For workers only."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from portkit.fitting.fisher_sums import Weighting
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.types import tensor_type
from portkit.quantization.quantizers import quantizer, to_float32
from portkit.system.machine import cores
from portkit.system.worker import server

SAMPLE, SLOW_SAMPLE = 2**18, 2**14  # values sampled per tensor; fewer for types that are slow to quantize


def measure(
    model: GgufModel,
    types: Mapping[str, list[str]],
    curvatures: Mapping[str, Weighting],
    importances: Path,
    library: Path,
) -> dict[str, dict[str, tuple[float, float]]]:
    """Return, by tensor and type, the relative output error and the KL that the curvatures predict."""

    def measure_one(name: str) -> dict[str, tuple[float, float]]:
        (path, tensor), imatrix = model.tensors[name], importances / f"{name}.importance"
        height, width = tensor.shape[-2:]
        stored = np.memmap(path, mode="r", offset=tensor.offset, shape=(tensor.nbytes,))
        stored = stored.reshape(int(np.prod(tensor.shape[:-1])), -1)  # type: ignore[assignment]
        guide = np.fromfile(imatrix, np.float32).reshape(-1, width) if imatrix.exists() else None
        inputs = np.ones((len(stored) // height, width)) if guide is None else guide.astype("f8")
        pieces = (np.frombuffer(piece, np.uint8).reshape(-1, stored.shape[1]) for piece in model.pieces(name))
        rows = (to_float32(library, tensor.type, piece) for piece in pieces)
        energy = np.concatenate([np.square(each).sum(1, dtype="f8") for each in rows])
        fisher_loss = curvatures.get(name, Weighting(np.zeros(len(stored)), inputs))
        # Importance sampling: rows that matter more to either estimate are drawn more often, and weighted down.
        odds = sum(_normalize(each) for each in (energy, energy * fisher_loss.rows, np.ones(len(stored))))
        order = np.random.default_rng(0).choice(len(stored), max(8, SAMPLE // width), p=(odds := _normalize(odds)))
        by_type = {}
        for kind in types[name]:
            drawn = order[: max(8, SLOW_SAMPLE // width)] if tensor_type(kind).slow else order
            totals = np.zeros(3)
            for expert in np.unique(drawn // height):
                chosen = drawn[drawn // height == expert]
                sample = np.ascontiguousarray(stored[chosen])
                blocks = quantizer(library, tensor.type, kind)(sample, None if guide is None else guide[expert])
                values = to_float32(library, tensor.type, sample).astype("f8")
                errors, counts = np.square(to_float32(library, kind, blocks) - values), 1 / (odds[chosen] * len(drawn))
                by_curvature = errors @ fisher_loss.columns[expert] * fisher_loss.rows[chosen]
                totals += np.stack([errors @ inputs[expert], np.square(values) @ inputs[expert], by_curvature]) @ counts
            by_type[kind] = (totals[0] / max(totals[1], 1e-300), totals[2])
        return by_type

    results = {}
    with ThreadPoolExecutor(cores()) as pool:
        for done, (name, by_type) in enumerate(zip(types, pool.map(measure_one, types), strict=True), 1):
            results[name] = by_type
            server.send("done", done)
    return results


def _normalize(values: Any) -> Any:
    return values / max(values.sum(), 1e-300)
