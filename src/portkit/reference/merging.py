"""Merges an adapter into its base with peft, and checks that the outputs stay the same. For workers only."""

from pathlib import Path
from typing import Any

import torch

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.quantization import lossless_type
from portkit.errors import InputError, first_line, format_size
from portkit.reference import loading
from portkit.reference.lazy_weights import load_all
from portkit.runtime.metrics import kl_divergence
from portkit.system.worker.server import Relay
from portkit.system.workspace import workspace

MOST_IN_FLOAT32 = 10**10
MAX_KL = {torch.float32: 1e-5, torch.float16: 5e-2, torch.bfloat16: 5e-2}


def merge(base: Checkpoint, adapter: Adapter, folder: Path, trust_remote_code: bool, exact: bool) -> None:
    needed = loading.float32_bytes(base)
    # The dtype depends on the model's size, not on free memory, so that every machine writes the same bytes.
    narrow = {"bf16": torch.bfloat16, "f16": torch.float16}.get(lossless_type(base), torch.float32)
    dtype = torch.float32 if exact or needed <= MOST_IN_FLOAT32 else narrow
    if dtype != torch.float32:
        Relay().warn(f"Merging in the base's own 16-bit type, since float32 would take {format_size(needed)}.")
    with workspace(folder.parent) as scratch, torch.no_grad():
        load_all(model := loading.load_model(base, scratch, trust_remote_code, dtype))
        wrapped = loading.load_adapter(model, base, adapter, scratch)
        before = _logits(wrapped)
        head = _unwrap_layer(wrapped.get_base_model().get_output_embeddings())
        if head is not None:  # or else merging into one of a tied pair would change the other
            head.weight = torch.nn.Parameter(head.weight.clone())
        tied = head is not None and getattr(wrapped.config, "tie_word_embeddings", False)  # peft will switch it off
        try:
            model = wrapped.merge_and_unload(safe_merge=True)
        except Exception as error:
            raise InputError(f"peft can't merge this adapter: {first_line(error)}") from error
        if tied:
            _retie_if_equal(model)
        after = _logits(model)
        if before.shape != after.shape or not kl_divergence(before, after).mean() <= MAX_KL[dtype]:
            raise InputError("Merged by peft, this adapter no longer computes the same, so it can't be made a GGUF.")
        # Save elsewhere first, since the folder holds links to the base's own files.
        model.save_pretrained(scratch / "saved", max_shard_size="2GB")
        for file in (scratch / "saved").iterdir():
            if not (folder / file.name).exists():
                file.rename(folder / file.name)


def _unwrap_layer(module: Any) -> Any:
    """Return the layer inside peft's wrappers."""
    while inner := next((name for name in ("base_layer", "original_module") if hasattr(module, name)), None):
        module = getattr(module, inner)
    return module


def _retie_if_equal(model: Any) -> None:
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if equal := torch.equal(head.weight, embeddings.weight):
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = equal


def _logits(model: Any) -> Any:
    rows = model.config.get_text_config().vocab_size
    ids = torch.randint(rows, (1, 16), generator=torch.Generator().manual_seed(0))
    output = model(input_ids=ids)
    return output[0].float().numpy()
