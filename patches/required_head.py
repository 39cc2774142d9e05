"""For OLMo 2, GPT-NeoX and others, the runtime requires an output head, which a tied checkpoint doesn't store."""

from collections.abc import Callable
from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, adding_tensors, current, quirks, samples


def stores_one_table(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.head) != bool(checkpoint.embeddings) and not checkpoint.adapter


def copy_embeddings(model: Any) -> dict[str, Callable[[], Any]]:
    from portkit.patching import reference

    checkpoint = current().checkpoint
    if not quirks.NEEDS_HEAD.fullmatch(model.gguf_writer.arch):
        return {}
    tied = reference.setting(checkpoint, "tie_word_embeddings")
    stored = {model.tensor_map.get_name(name, (".weight",)): load for name, load in model.model_tensors.items()}
    if not checkpoint.settings.get("tie_word_embeddings", tied) or "output.weight" in stored:
        return {}
    return {"lm_head.weight": stored["token_embd.weight"]} if "token_embd.weight" in stored else {}


def fixed(upstream: Upstream) -> bool:
    def has_head(family: str) -> bool:
        sample = samples.family(f"{family}ForCausalLM", tie_word_embeddings=True).with_tensors(samples.llama().tensors)
        return "output.weight" in sample.convert(upstream).tensors

    return all(map(has_head, ("Olmo2", "GPTNeoX", "Qwen2Moe")))


PATCH = Patch(
    status=Pending(),
    applies=stores_one_table,
    hooks=adding_tensors(copy_embeddings),
    fixed=fixed,
)
