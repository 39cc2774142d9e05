"""Measures an imatrix on the reference model, one layer at a time: the sum of squares of each matrix's inputs."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from portkit.checkpoint.quantization import decoded
from portkit.errors import ConversionError
from portkit.fitting import running
from portkit.fitting.inputs import JobInputs, Tokens
from portkit.fitting.layout import HEADS, layer_of
from portkit.fitting.weights import Weight
from portkit.gguf_file.imatrix import write_imatrix
from portkit.reference import loading
from portkit.reference.drafts import Draft, load_drafts
from portkit.reference.structure import decoder_layers, forcing_experts
from portkit.system.resuming import load_arrays, save_arrays
from portkit.system.worker import server
from portkit.system.workspace import workspace

GROUP_TOKENS = 2048  # run together, and then saved


def measure(inputs: JobInputs, passages: Tokens, unmatched: tuple[str, ...], path: Path) -> None:
    """Write the imatrix to `path`. Every column of the `unmatched` tensors gets the same importance."""
    groups, layout = running.batches(passages, GROUP_TOKENS), inputs.layout
    sums = load_arrays(saved := inputs.folder / "imatrix.npz")
    done = int(sums.pop("groups", 0))
    progress = running.Progress("Measuring the imatrix", layout.depth, len(groups) - done)
    with running.loaded(inputs) as model, workspace() as scratch:
        drafts = list[Draft]()
        with _doing_without_drafts():
            load = partial(running.load, inputs, scratch=scratch)
            drafts += load_drafts(decoded(inputs.checkpoint), layout.depth, layout.draft_layers, load)
        for number, group in enumerate(groups[done:], done + 1):
            _run(inputs, model, drafts, running.batches(group.tolist()), sums, progress)
            save_arrays(saved, sums | {"groups": number})
            progress.finish_pass()
        unreached = {name: (each[:, -1] == 0) for name, each in sums.items() if not each[:, -1].all()}
        if unreached:
            _run(inputs, model, drafts, running.batches(passages[:1]), forced := dict[str, Any](), None)
            for name in unreached.keys() & forced.keys():
                sums[name][unreached[name]] = forced[name][unreached[name]]
    if faulty := [name for name, each in sums.items() if not np.isfinite(each).all()]:
        raise ConversionError(f"The model's activations aren't finite at {faulty[0]}. Check the checkpoint's weights.")
    sums |= {name: _zeros(layout.tensors[name].shape) + 1 for name in unmatched if name not in sums}
    idle = {
        (layer_of(name) or 0, int(each))
        for name in unreached
        if "exps" in name
        for each in unreached[name].nonzero()[0]
    }
    write_imatrix(path, sums, len(passages), len(passages[0]), layout.draft_layers, sorted(idle))


@contextmanager
def _doing_without_drafts() -> Iterator[None]:
    """Go on if a draft layer can't be loaded or run. It then gets types that need no imatrix."""
    try:
        with running.explaining_failures():
            yield
    except loading.Unavailable as error:
        server.send("log", f"The draft layers can't be calibrated. {error}")


def _zeros(shape: tuple[int, ...]) -> Any:
    """Return a row for each matrix of a tensor: the sum for each column, and then the number of tokens."""
    return np.zeros((math.prod(shape[:-2]), shape[-1] + 1), np.float32)


def _run(
    inputs: JobInputs,
    model: Any,
    drafts: list[Draft],
    batches: list[Any],
    sums: dict[str, Any],
    progress: running.Progress | None,
) -> None:
    """Add these tokens to the sums. Without `progress`, some of them are also sent through every expert."""

    def accumulate(weight: Weight, waiting: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        while waiting:
            values = waiting.pop(call := next(iter(waiting)))
            for each in weight.placements:
                if each.is_first and (each.tensor in HEADS or layer_of(each.tensor) is not None):
                    row = sums.setdefault(each.tensor, _zeros(inputs.layout.tensors[each.tensor].shape))[each.matrix]
                    squares = values.square()
                    row[:-1] += squares.sum(0)[each.columns].numpy()
                    row[-1] += int(squares.sum(1).count_nonzero())  # Llama 4 sends zeros to the experts not chosen
            yield call, None if weight.is_head else weight.multiply(values)

    with nullcontext() if progress else forcing_experts(model):
        calls = [partial(_run_model, model, ids, bool(drafts)) for ids in batches]
        endings = running.run(inputs, calls, accumulate, progress)
    for layer, draft in enumerate(drafts, inputs.layout.depth):
        with _doing_without_drafts(), nullcontext() if progress else forcing_experts(draft.model):
            calls = [partial(draft.run, ids, *ending) for ids, ending in zip(batches, endings, strict=True)]
            running.run(inputs, calls, accumulate, layer=layer)


def _run_model(model: Any, ids: Any, has_drafts: bool) -> Any:
    """Run the model. For its draft layers, return its last hidden states and its last layer's other arguments."""
    if not has_drafts:
        return running.run_to_the_head(model, ids)
    seen, thread = dict[str, Any](), threading.current_thread()

    def keep(**values: Any) -> None:
        if threading.current_thread() is thread:
            seen.update(values)

    last, norm = decoder_layers(model)[-1], model.get_decoder().norm
    with (
        last.register_forward_pre_hook(lambda _, args, kwargs: keep(args=args[1:], kwargs=kwargs), with_kwargs=True),
        norm.register_forward_hook(lambda _, __, output: keep(hidden=output)),
    ):
        running.run_to_the_head(model, ids)
    return seen["hidden"], seen["args"], seen["kwargs"]
