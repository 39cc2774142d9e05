"""Loads the source model in transformers, with its adapter in peft. For workers only."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from portkit.checkpoint import Adapter, Checkpoint, kind, own_code, tensors
from portkit.checkpoint.adapter import vocabulary_rows
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.patterns import Patterns
from portkit.checkpoint.quantization import can_decode, decoded, decoded_shapes, quantization_config
from portkit.checkpoint.staging import placeholder_targets, stage, stage_adapter
from portkit.checkpoint.tokenizer.vocabulary import MOST_TOKENS
from portkit.checkpoint.tuning import with_adapters_tokenizer
from portkit.errors import InputError, first_line, list_some
from portkit.reference import effective_config, layers, modeling
from portkit.reference.shapes import used_parameters
from portkit.system.private_apis import peft_pattern_lookup


class Unavailable(InputError):
    """transformers can't run this checkpoint."""


class NoReference(Unavailable):
    """transformers can't run this checkpoint, and isn't expected to, so the source is not at fault."""


def float32_bytes(checkpoint: Checkpoint) -> int:
    return 4 * sum(torch.Size(shape or ()).numel() for shape in decoded_shapes(checkpoint).values())


def why_no_reference(checkpoint: Checkpoint, trust_remote_code: bool) -> str | None:
    """Return why transformers can't be expected to load the checkpoint, or None if it should load."""
    if own_code.needs_trust(checkpoint) and not trust_remote_code:
        return own_code.untrusted_message(checkpoint)
    if not modeling.model_class(checkpoint) and not (trust_remote_code and own_code.own_class(checkpoint)):
        cure = " Its own code runs with --trust-remote-code." * bool(own_code.own_class(checkpoint))
        return modeling.unknown_architecture_message(checkpoint) + cure
    if not can_decode(checkpoint):
        method = quantization_config(checkpoint).get("quant_method")
        return f"portkit has no reference decoder for {method or 'these quantized'} weights."
    return None


def load_model(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool, dtype: Any = torch.float32) -> Any:
    """Return the model with lazy matrices, which are read from the checkpoint whenever they are used."""
    if reason := why_no_reference(checkpoint, trust_remote_code):
        raise NoReference(reason)
    checkpoint, cls = decoded(checkpoint), modeling.model_class(checkpoint)
    if trust_remote_code and own_code.own_class(checkpoint):
        try:
            return _load(checkpoint, partial(_load_own_code, checkpoint, scratch), dtype)
        except Unavailable:  # a publisher's code often needs an older transformers, or a GPU's kernels
            if not cls or not own_code.is_adopted(checkpoint):
                raise
    if _generates_with_tied_head(checkpoint):
        cls = getattr(transformers, f"{checkpoint.architecture.removesuffix('Model')}ForCausalLM")
    with suppress(Exception):  # if the config is at fault, loading will say so below
        checkpoint = modeling.align_prefixes(checkpoint)

    def load_stock(options: dict[str, Any]) -> Any:
        config = modeling.load_config(modeling.raw_config(checkpoint))
        # The other attention kernels skip logit soft-capping.
        return cls.from_pretrained(None, config=config, attn_implementation="eager", **options)

    return _load(checkpoint, load_stock, dtype)


def _generates_with_tied_head(checkpoint: Checkpoint) -> bool:
    """Return whether it was saved through AutoModel, and AutoModelForCausalLM would use its embeddings as the head."""
    is_decoder = effective_config.is_backbone(checkpoint) and kind.kind_of(checkpoint) == kind.GENERATION
    return is_decoder and bool(effective_config.setting(checkpoint, "tie_word_embeddings"))


def is_own_code(model: Any) -> bool:
    return not type(model).__module__.startswith("transformers.")


def _load(checkpoint: Checkpoint, from_pretrained: Callable[[dict[str, Any]], Any], dtype: Any) -> Any:
    weights = {
        name: layers.lazy_weight(name, info) if info.shape[1:] and info.count else tensors.load(info)
        for name, info in checkpoint.tensors.items()
    }
    options = {"state_dict": weights, "dtype": dtype, "output_loading_info": True, **modeling.LOADING}
    try:
        model, report = from_pretrained(options)
    except Exception as error:
        raise Unavailable(f"transformers can't load the source: {first_line(error)}") from error
    if hasattr(model, "set_experts_implementation"):  # the others take all the experts at once
        model.set_experts_implementation("eager")
    needed = used_parameters(model, checkpoint) | {name for name, _ in model.named_buffers()}
    if missing := sorted(name for name in needed.intersection(report["missing_keys"]) if not OTHER_TOWERS.search(name)):
        # A checkpoint with code of its own may share no more than a name with transformers' class.
        is_stand_in = not is_own_code(model) and "auto_map" in checkpoint.config
        fault = NoReference if is_stand_in and report["unexpected_keys"] else Unavailable
        raise fault(f"transformers finds no weights for {list_some(missing)} in the source.")
    return model.eval()


def _load_own_code(checkpoint: Checkpoint, scratch: Path, options: dict[str, Any]) -> Any:
    """Load the model class that the checkpoint's own Python defines."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    folder = stage(checkpoint, scratch / "source", trust_remote_code=True)
    cls = get_class_from_dynamic_module(own_code.own_class(checkpoint), folder)
    options = options | {"attn_implementation": "eager"}
    if cls.from_pretrained.__func__ is transformers.PreTrainedModel.from_pretrained.__func__:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        return cls.from_pretrained(None, config=config, **options)
    # A class with a loader of its own may read the files itself, so it gets them, and holds the whole model.
    renamed = any(name != info.key for name, info in checkpoint.tensors.items())
    if renamed or checkpoint.derived or placeholder_targets(checkpoint, folder):
        for path in [*folder.glob("model*.safetensors*"), *folder.glob("pytorch_model*.bin")]:
            path.unlink()
        tensors.save(checkpoint.tensors, folder / "model.safetensors")
    (folder / "generation_config.json").unlink(missing_ok=True)  # it is validated on loading, and logits ignore it
    options = {key: value for key, value in options.items() if key != "state_dict"}
    return getattr(transformers, str(own_code.auto_class(checkpoint))).from_pretrained(
        folder, trust_remote_code=True, **options
    )


def _resize(model: Any, rows: int) -> None:
    """Resize the vocabulary. New rows get the old rows' mean, as transformers centres them, until the adapter loads."""
    before = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for table in layer.parameters():
            table.data[before:] = table.data[:before].mean(0, dtype=torch.float64)


def quick_patterns() -> AbstractContextManager[None]:
    """Speed up peft's rank_pattern lookup, which tries each key on each module, by passing only the matching key."""
    index = cache(lambda keys: Patterns(dict.fromkeys(keys)))

    def find(original: Any, keys: Any, module: str) -> Any:
        key = index(tuple(keys)).key(module)
        return original([] if key is None else [key], module)

    return peft_pattern_lookup(lambda original: partial(find, original))


def load_adapter(model: Any, base: Checkpoint, adapter: Adapter, scratch: Path) -> Any:
    import peft

    rows = vocabulary_rows(with_adapters_tokenizer(base, adapter), adapter)
    if rows and rows != len(model.get_input_embeddings().weight):
        if rows > MOST_TOKENS:
            raise InputError(f"The adapter has {rows:,} tokens, past the limit of {MOST_TOKENS:,}. Check its config.")
        _resize(model, rows)
    torch.manual_seed(0)  # some initialisations are replayed on loading, with random numbers
    try:
        folder = stage_adapter(adapter, scratch / "adapter")
        with quick_patterns():
            wrapped = peft.PeftModel.from_pretrained(model, folder)
        # Loading is silent about tensors that found no module; loading again reports them.
        unused = peft.set_peft_model_state_dict(wrapped, peft.load_peft_weights(str(folder), "cpu")).unexpected_keys
    except Exception as error:
        raise InputError(
            f"peft can't put this adapter on this base: {first_line(error)} Check that it was trained on this model."
        ) from error
    if unused := [name for name in unused if ".lora_" in name]:
        raise InputError(f"The base has no place for {list_some(unused, 2)}. Check that the adapter was trained on it.")
    return wrapped.eval()
