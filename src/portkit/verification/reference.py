"""The right answers, from transformers and peft in float32. For workers only."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from portkit.checkpoint import Adapter, Checkpoint, kind
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.quantization import quantized_modules
from portkit.checkpoint.stage import stage
from portkit.errors import InputError, first_line, raise_if_disk_full
from portkit.findings import FAILED, NOT_RUN, Verdict
from portkit.reference import images, loading, modeling, sentences
from portkit.system.machine import usable_memory
from portkit.tokenization.vocabulary import bare_tokenizer
from portkit.verification.chat import VARIABLES, Chat, conversations
from portkit.verification.distance import normalised
from portkit.verification.evaluation import CHUNKS, CONTEXT, Passages
from portkit.verification.expectations import expect_tokens
from portkit.verification.oracle import CLIP, MAX_BYTES, Logits, Oracle, Sample, Settings, Vectors
from portkit.verification.settings import expect_settings
from portkit.verification.standards import Outline
from portkit.verification.thresholds import MAX_KL

TOP, MOST_ADDED = 32, 256
NOT_CAUSAL = "{} is not a causal language model, so it has no logits to compare."


def _settings(checkpoint: Checkpoint) -> Settings:
    return expect_settings(checkpoint, modeling.default_settings(checkpoint), modeling.attention_window(checkpoint))


def outline(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> Outline:
    cls, reason = modeling.model_class(checkpoint), loading.no_reference(checkpoint, trust_remote_code)
    takes = inspect.signature(cls.forward).parameters if cls else {}
    if cls and "input_ids" not in takes:
        reason = f"{checkpoint.architecture} takes no text."
    chats = list(_render_chats(checkpoint, scratch, trust_remote_code))
    return Outline(_settings(checkpoint), chats, reason, "position_ids" in takes)


def _chat_tokenizer(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> tuple[Any, dict[str, str]]:
    """With the special tokens that it doesn't know by itself."""
    assert checkpoint.vocabulary
    folder = stage(replace(checkpoint, weights={}, derived=False), scratch / "tokenizer", trust_remote_code)
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code), {}
    except Exception:  # a class that this transformers lacks; any other renders alike
        return transformers.PreTrainedTokenizerFast(tokenizer_object=bare_tokenizer()), checkpoint.vocabulary.named


def render(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool, entries: list[Any]) -> list[str]:
    """Conversations go through the chat template, and texts stay as they are."""
    if not checkpoint.vocabulary or not (templates := checkpoint.vocabulary.templates):
        raise InputError(
            "The calibration file has conversations, and this model has no chat template. Give plain texts."
        )
    (tokenizer, named), texts = _chat_tokenizer(checkpoint, scratch, trust_remote_code), []
    options = {"chat_template": templates.get("default") or next(iter(templates.values())), **named, **VARIABLES}
    render_turns = partial(tokenizer.apply_chat_template, tokenize=False, **options)
    for number, entry in enumerate(entries, 1):
        try:
            texts.append(entry if isinstance(entry, str) else _render_conversation(entry, render_turns))
        except Exception as error:
            raise InputError(
                f"The chat template refuses entry {number} of the calibration file: {first_line(error)} Mend it."
            ) from error
    return texts


def _render_conversation(turns: list[dict[str, Any]], render_turns: Callable[[Any], str]) -> str:
    """Render with each turn's content as a string, or else as a list of parts, which multimodal templates expect."""
    asked = next((turn["content"] for turn in turns if turn["role"] == "user"), turns[-1]["content"])
    word = max(re.findall(r"[A-Za-z0-9]+", asked) or asked.split(), key=len, default="")
    try:
        if word in (text := render_turns(turns)):
            return text
        failure: Exception = ValueError("it leaves out the turns' text. Check the names of their roles.")
    except Exception as error:
        failure = error
    with suppress(Exception):
        text = render_turns([turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns])
        if word in text and "'type': 'text'" not in text:
            return text
    raise failure


def _render_chats(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> Iterator[Chat]:
    """Only the texts are taken from this tokenizer: transformers 5 may split them otherwise than tokenizer.json."""
    if not checkpoint.vocabulary or not (chats := list(conversations(checkpoint.vocabulary))):
        return
    tokenizer, named = _chat_tokenizer(checkpoint, scratch, trust_remote_code)
    for chat in chats:
        options = {"chat_template": checkpoint.vocabulary.templates[chat.template], "tools": chat.tools or None}
        with suppress(Exception):  # the template refuses this conversation
            text = tokenizer.apply_chat_template(
                chat.messages, tokenize=False, add_generation_prompt=True, **options, **named, **VARIABLES
            )
            yield replace(chat, text=text)


def _load(checkpoint: Checkpoint, adapter: Adapter | None, scratch: Path, trust_remote_code: bool) -> Any:
    placement = {}
    if loading.float32_bytes(checkpoint) > usable_memory():
        # What doesn't fit is read from disk layer by layer. Half is left for the layer at work and its activations.
        placement = {
            "device_map": "auto",
            "max_memory": {"cpu": usable_memory() // 2},
            "offload_folder": scratch / "offload",
        }
    model = loading.load_model(checkpoint, scratch, trust_remote_code, **placement)
    return loading.load_adapter(model, checkpoint, adapter, scratch) if adapter else model


def _unavailable(error: loading.Unavailable) -> Verdict:
    raise_if_disk_full(error, "Loading the source in transformers")
    return Verdict(NOT_RUN if isinstance(error, loading.NoReference) else FAILED, str(error))


def predictions(model: Any, passages: Passages) -> Iterator[Any]:
    for ids in passages.inputs:
        given = {"input_ids": torch.tensor([ids])}
        if passages.positions:  # without a mask, a gap would be taken for the start of another text
            given |= {
                "position_ids": torch.tensor([passages.positions]),
                "attention_mask": torch.ones(1, len(ids)).long(),
            }
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            given["logits_to_keep"] = len(ids) - passages.first
        try:
            with torch.no_grad():
                found = modeling.outputs(model, **given)
        except Exception as error:
            raise loading.Unavailable(f"transformers can't run the source: {first_line(error)}") from error
        yield found[0, passages.first - len(ids) : -1].float().numpy()


def predict(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    scratch: Path,
    trust_remote_code: bool,
    wanted: dict[Path, Passages],
) -> Verdict | None:
    """Save the source's logits for each set of passages, or say why there are none."""
    try:
        model = _load(checkpoint, adapter, scratch, trust_remote_code)
        if not model.can_generate():
            raise loading.NoReference(NOT_CAUSAL.format(checkpoint.architecture))
        for path, passages in wanted.items():
            np.save(part := path.with_name("unfinished.npy"), np.stack(list(predictions(model, passages))))
            part.replace(path)
    except loading.Unavailable as error:
        return _unavailable(error)
    return None


def compare_layers(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    scratch: Path,
    trust_remote_code: bool,
    passages: Passages,
    outputs: dict[int, Path],
    stack: str,
) -> dict[int, float]:
    """The relative error of each layer's output in the first passage, where it is scored."""
    model = _load(checkpoint, adapter, scratch, trust_remote_code)
    other = {"encoder": "decoder", "decoder": "encoder"}[stack] if model.config.is_encoder_decoder else "none"
    found = (each for name, each in model.named_modules() if not OTHER_TOWERS.search(name) and other not in name)
    layers = next((each for each in found if isinstance(each, torch.nn.ModuleList) and len(each) > max(outputs)), ())
    errors = _measured(layers, outputs, passages.first)
    next(predictions(model, passages))
    return errors


def _measured(layers: Any, outputs: dict[int, Path], first: int) -> dict[int, float]:
    """It fills when the model is run."""
    errors = {}

    def measure(layer: int, module: Any, inputs: Any, output: Any) -> None:
        ours = (output[0] if isinstance(output, tuple) else output).float().numpy()
        if (theirs := np.fromfile(outputs[layer], np.float32)).size == ours.size and ours.ndim <= 3:
            wanted, found = (each.reshape(-1, ours.shape[-1])[first:] for each in (ours, theirs))
            errors[layer] = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))

    for layer in outputs if layers else ():
        layers[layer].register_forward_hook(partial(measure, layer))
    return errors


def vectors(
    checkpoint: Checkpoint, adapter: Adapter | None, scratch: Path, trust_remote_code: bool, asked: Vectors
) -> list[list[float]] | Verdict:
    def answer(sample: Sample) -> Any:
        if asked.kind == kind.EMBEDDING:
            return sentences.embedding(checkpoint, model, sample.ids)
        types = [int(i >= (sample.second_from or len(sample.ids))) for i in range(len(sample.ids))]
        return sentences.scores(model, sample.ids, types, asked.words)

    try:
        model = _load(checkpoint, adapter, scratch, trust_remote_code)
        with torch.no_grad():
            return [answer(sample).tolist() for sample in asked.samples]
    except loading.Unavailable as error:
        return _unavailable(error)
    except Exception as error:
        raise_if_disk_full(error, "Loading the source in transformers")
        return Verdict(FAILED, f"transformers can't run the source: {first_line(error)}")


def see(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    scratch: Path,
    trust_remote_code: bool,
    folder: Path,
    tile: tuple[int, int],
) -> tuple[Any, dict[int, float]] | Verdict:
    """The embeddings for the pixels that libmtmd left in the folder, and the relative error of each of its layers."""
    paths = dict(sorted((int(path.name.partition("-")[2]), path) for path in folder.glob("layer_out-*")))
    try:
        model = _load(checkpoint, adapter, scratch, trust_remote_code)
        pixels = torch.from_numpy(np.fromfile(folder / "pixels", np.float32)).reshape(-1, *tile[::-1])
        errors = _measured(images.layers(model, len(paths)), paths, 0)
        with torch.no_grad():
            return images.embeddings(checkpoint, model, pixels).numpy(), errors
    except Exception as error:
        raise_if_disk_full(error, "Loading the source in transformers")
        return Verdict(NOT_RUN, f"portkit can't hand an image to this tower in transformers: {first_line(error)}")


def make_oracle(
    checkpoint: Checkpoint, adapter: None, scratch: Path, trust_remote_code: bool, corpus: str, more: dict[str, Any]
) -> Oracle:
    """`more` are the fields that the tasks have made. With vectors among them, it needs no logits."""
    assert checkpoint.vocabulary
    tokens, expected = expect_tokens(checkpoint, most_added=MOST_ADDED), _settings(checkpoint)
    made = partial(
        Oracle,
        made_with=f"transformers {transformers.__version__}, float32",
        quantized_source=bool(quantized_modules(checkpoint)),
        max_kl=MAX_KL,
        tokens=tokens,
        settings=expected,
        **more,
    )
    if "vectors" in more:
        return made()
    context = min(CONTEXT, expected.context_length or CONTEXT)
    bos = checkpoint.settings["decoder_start_token_id"] if checkpoint.settings.get("is_encoder_decoder") else tokens.bos
    ids = checkpoint.vocabulary.tokenizer.encode(corpus, add_special_tokens=False).ids
    ids = ids if bos is None else [bos, *ids]
    chunks = [ids[i * context : (i + 1) * context] for i in range(min(CHUNKS, len(ids) // context))]
    model = _load(checkpoint, None, scratch, trust_remote_code)
    exact = normalised(np.concatenate(list(predictions(model, Passages(chunks, bos, context // 2)))))
    following = [token for chunk in chunks for token in chunk[context // 2 + 1 :]]
    clipped = normalised(exact, CLIP)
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
        oracle = made(logits=logits)
        if len(oracle.text()) < MAX_BYTES:
            break
    return oracle
