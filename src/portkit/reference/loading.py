"""Loads the source model in transformers, with its adapter in peft. For workers only."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from portkit.checkpoint import Adapter, Checkpoint, kind
from portkit.checkpoint.model import EMBEDDINGS, OTHER_TOWERS
from portkit.checkpoint.quantization import decoded_shapes, quantization_config, quantized_modules
from portkit.checkpoint.stage import INDEX, stage, stage_adapter
from portkit.errors import InputError, first_line, some
from portkit.reference import decoding, modeling
from portkit.reference.shapes import used_parameters

SHARD_BYTES = 2**30
AUTO_CLASSES = {kind.EMBEDDING: "AutoModel"} | dict.fromkeys(kind.SCORING, "AutoModelForSequenceClassification")


class Unavailable(InputError):
    """transformers can't run this checkpoint."""


class NoReference(Unavailable):
    """Nor could it be expected to."""


def float32_bytes(checkpoint: Checkpoint) -> int:
    return 4 * sum(torch.Size(shape or ()).numel() for shape in decoded_shapes(checkpoint).values())


def no_reference(checkpoint: Checkpoint, trust_remote_code: bool) -> str | None:
    """Why transformers can't be expected to load it."""
    own_code = "auto_map" in checkpoint.config
    if not modeling.model_class(checkpoint) and not (trust_remote_code and own_code):
        return modeling.unknown(checkpoint) + " Its own code runs with --trust-remote-code." * own_code
    if not decoding.can_decode(checkpoint):
        method = quantization_config(checkpoint).get("quant_method")
        return f"portkit has no reference decoder for {method or 'these quantized'} weights."
    return None


def load_model(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool, **placement: Any) -> Any:
    if reason := no_reference(checkpoint, trust_remote_code):
        raise NoReference(reason)
    with suppress(Exception):  # if the config is at fault, loading will say so below
        checkpoint = modeling.aligned(checkpoint)
    folder = stage(checkpoint, scratch / "source", trust_remote_code)
    renamed = any(name != info.key for name, info in checkpoint.tensors.items())
    if renamed or quantized_modules(checkpoint) or not (folder / INDEX).exists():
        _write_floats(checkpoint, folder)
    (folder / "generation_config.json").unlink(missing_ok=True)  # it is validated on loading, and logits ignore it
    options = {"dtype": torch.float32, "output_loading_info": True, **modeling.LOADING, **placement}
    try:
        if cls := modeling.model_class(checkpoint):
            config = modeling.load_config(modeling.raw_config(checkpoint))
            # The other attention kernels skip logit soft-capping.
            model, report = cls.from_pretrained(folder, config=config, attn_implementation="eager", **options)
        else:
            auto = getattr(transformers, AUTO_CLASSES.get(kind.kind_of(checkpoint), "AutoModelForCausalLM"))
            model, report = auto.from_pretrained(folder, trust_remote_code=True, **options)
    except Exception as error:
        raise Unavailable(f"transformers can't load the source: {first_line(error)}") from error
    needed = used_parameters(model, checkpoint) | {name for name, _ in model.named_buffers()}
    if missing := sorted(name for name in needed.intersection(report["missing_keys"]) if not OTHER_TOWERS.search(name)):
        # A checkpoint with code of its own may share no more than a name with transformers' class.
        fault = NoReference if cls and "auto_map" in checkpoint.config and report["unexpected_keys"] else Unavailable
        raise fault(f"transformers finds no weights for {some(missing)} in the source.")
    return model.eval()


def _write_floats(checkpoint: Checkpoint, folder: Path) -> None:
    """Replace the staged links with plain safetensors shards."""
    for link in [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]:
        link.unlink()
    weight_map: dict[str, str] = {}
    shard: dict[str, Any] = {}

    def close_shard() -> None:
        name = f"model-{len(weight_map)}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, name))
        shard.clear()

    held = 0
    for name, tensor in decoding.float_tensors(checkpoint):
        if held > SHARD_BYTES:
            close_shard()
            held = 0
        shard[name] = tensor.clone().contiguous()
        held += tensor.nbytes
    close_shard()
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def load_adapter(model: Any, adapter: Adapter, scratch: Path) -> Any:
    import peft

    for name, info in adapter.tensors.items():  # a fine-tune that added tokens saves its larger embeddings
        plain = name.replace(".base_layer", "").replace(".modules_to_save", "")
        if EMBEDDINGS.search(plain) and not OTHER_TOWERS.search(plain):
            rows, width = model.get_input_embeddings().weight.shape
            if info.shape[1:] == (width,) and info.shape[0] != rows:
                model.resize_token_embeddings(info.shape[0], mean_resizing=False)
    torch.manual_seed(0)  # some initialisations are replayed on loading, with random numbers
    try:
        folder = stage_adapter(adapter, scratch / "adapter")
        wrapped = peft.PeftModel.from_pretrained(model, folder)
        # Loading is silent about tensors that found no module; loading again reports them.
        unused = peft.set_peft_model_state_dict(wrapped, peft.load_peft_weights(str(folder), "cpu")).unexpected_keys
    except Exception as error:
        raise InputError(
            f"peft can't put this adapter on this base: {first_line(error)} Check that it was trained on this model."
        ) from error
    if unused := [name for name in unused if ".lora_" in name]:
        raise InputError(f"The base has no place for {some(unused, 2)}. Check that the adapter was trained on it.")
    return wrapped.eval()
