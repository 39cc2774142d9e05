"""The right answers, from transformers and peft in float32. For workers only."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.quantization import quantized_modules
from portkit.errors import first_line
from portkit.findings import FAILED, NOT_RUN, Verdict
from portkit.reference import loading, modeling
from portkit.system.machine import usable_memory
from portkit.verification.dump import Distance, Dump, distance, normalised
from portkit.verification.evaluation import CHUNKS, CONTEXT
from portkit.verification.expectations import expect_tokens
from portkit.verification.oracle import MAX_BYTES, Logits, Oracle, Settings
from portkit.verification.settings import expect_settings
from portkit.verification.thresholds import MAX_KL

TOP, MOST_ADDED = 32, 256
NOT_CAUSAL = "{} is not a causal language model, so it has no logits to compare."


def settings(checkpoint: Checkpoint) -> Settings:
    return expect_settings(checkpoint, modeling.default_settings(checkpoint))


def _load(checkpoint: Checkpoint, adapter: Adapter | None, scratch: Path, trust_remote_code: bool) -> Any:
    placement = {}
    if loading.float32_bytes(checkpoint) > usable_memory():
        # What doesn't fit is read from disk layer by layer. Half is left for the layer at work and its activations.
        placement = {
            "device_map": "auto",
            "max_memory": {"cpu": usable_memory() // 2},
            "offload_folder": scratch / "offload",
        }
    cls = modeling.model_class(checkpoint)
    if cls and not (cls.can_generate() and "input_ids" in inspect.signature(cls.forward).parameters):
        raise loading.NoReference(NOT_CAUSAL.format(checkpoint.architecture))
    model = loading.load_model(checkpoint, scratch, trust_remote_code, **placement)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise loading.NoReference(NOT_CAUSAL.format(checkpoint.architecture))
    return loading.load_adapter(model, adapter, scratch) if adapter else model


def _log_probabilities(model: Any, inputs: list[list[int]]) -> Iterator[Any]:
    for ids in inputs:
        try:
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits
        except Exception as error:
            raise loading.Unavailable(f"transformers can't run the source: {first_line(error)}") from error
        yield logits[0, len(ids) // 2 : -1].float().log_softmax(-1).numpy()


def compare(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    dump_path: Path,
    bos: int | None,
    scratch: Path,
    trust_remote_code: bool,
) -> Distance | Verdict:
    """The distance of a dump from the source on the same tokens, or why there is none."""
    dump = Dump(dump_path)
    try:
        model = _load(checkpoint, adapter, scratch, trust_remote_code)
        return distance(dump, _log_probabilities(model, dump.inputs(bos)))
    except loading.Unavailable as error:
        return Verdict(NOT_RUN if isinstance(error, loading.NoReference) else FAILED, str(error))


def make_oracle(checkpoint: Checkpoint, corpus: str, scratch: Path, trust_remote_code: bool) -> Oracle:
    assert checkpoint.vocabulary
    tokens, expected = expect_tokens(checkpoint, most_added=MOST_ADDED), settings(checkpoint)
    context = min(CONTEXT, expected.context_length or CONTEXT)
    ids = checkpoint.vocabulary.tokenizer.encode(corpus, add_special_tokens=False).ids
    ids = ids if tokens.bos is None else [tokens.bos, *ids]
    chunks = [ids[i * context : (i + 1) * context] for i in range(min(CHUNKS, len(ids) // context))]
    inputs = [[chunk[0] if tokens.bos is None else tokens.bos, *chunk[1:]] for chunk in chunks]
    exact = np.concatenate(list(_log_probabilities(_load(checkpoint, None, scratch, trust_remote_code), inputs)))
    following = [token for chunk in chunks for token in chunk[context // 2 + 1 :]]
    clipped = normalised(exact)
    order = np.argsort(-clipped, axis=-1, kind="stable")[:, :TOP]
    for top in range(TOP, 0, -4):
        logits = Logits(
            corpus=corpus,
            context=context,
            tokens=chunks,
            top_ids=order[:, :top].tolist(),
            top_log_probabilities=np.take_along_axis(clipped, order[:, :top], -1).round(4).tolist(),
            perplexity=round(float(np.exp(-exact[np.arange(len(exact)), following].mean(dtype=np.float64))), 4),
        )
        oracle = Oracle(
            made_with=f"transformers {transformers.__version__}, float32",
            quantized_source=bool(quantized_modules(checkpoint)),
            max_kl=MAX_KL,
            tokens=tokens,
            settings=expected,
            logits=logits,
        )
        if len(oracle.text()) < MAX_BYTES:
            break
    return oracle
