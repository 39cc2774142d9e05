"""Samples calibration text from the model itself, when portkit's own text is too short. For workers only."""

from functools import partial
from typing import Any

import torch

from portkit.fitting import running
from portkit.fitting.inputs import JobInputs, Tokens
from portkit.reference import layers, loading
from portkit.reference.lazy_weights import load_all
from portkit.system.machine import usable_memory
from portkit.system.resuming import remembered
from portkit.system.worker import server

BATCH, TOP_K = 32, 200


def sample(inputs: JobInputs, prompts: Tokens, length: int) -> Tokens:
    """Continue each prompt to `length` tokens. Every token reads all the weights, so they are held if they fit."""
    passages = Tokens()
    with running.loaded(inputs) as model, running.explaining_failures():
        if 2 * (needed := loading.float32_bytes(inputs.checkpoint)) < usable_memory():
            load_all(model)
            if layers.device() == "cuda" and 2 * needed < torch.cuda.mem_get_info()[0]:
                model.to("cuda")
        for start in range(0, len(prompts), BATCH):
            batch = torch.tensor(prompts[start : start + BATCH], device=model.device)
            passages += remembered(inputs.folder / f"sampled-{start}", partial(_continue, model, batch, length, start))
            server.send("progress", ("Sampling calibration text", len(passages), len(prompts), "passages"))
    return passages


@torch.no_grad()  # type: ignore[untyped-decorator]
def _continue(model: Any, prompts: Any, length: int, seed: int) -> Tokens:
    """Sample without the checkpoint's own settings, and past any end of text."""
    from transformers import GenerationConfig

    torch.manual_seed(seed)
    model.generation_config = GenerationConfig(do_sample=True, top_k=TOP_K, max_length=length, pad_token_id=0)
    return list(model.generate(prompts, attention_mask=torch.ones_like(prompts), eos_token_id=[]).tolist())
