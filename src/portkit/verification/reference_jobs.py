"""Worker jobs that compute the source model's reference outputs, with transformers and peft in float32."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from portkit.checkpoint import Checkpoint, kind, own_code
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.quantization import quantized_modules
from portkit.checkpoint.tokenizer.templates import VARIABLES
from portkit.checks import FAILED, NOT_RUN, Check
from portkit.errors import first_line, raise_if_disk_full
from portkit.reference import images, loading, modeling, other_tokenizers, sentences
from portkit.reference.chat_rendering import chat_tokenizer
from portkit.reference.layers import run_together
from portkit.reference.predicting import greedy_continuations, predictions
from portkit.runtime.engine import CHUNKS, CONTEXT, Passages
from portkit.runtime.metrics import log_probabilities
from portkit.verification.chat import Chat, conversations
from portkit.verification.expected_tokens import expect_tokens
from portkit.verification.oracle import (
    CLIP,
    MAX_BYTES,
    Oracle,
    Settings,
    StoredLogits,
    TextSample,
    TokenProbe,
    Vectors,
)
from portkit.verification.reference import Loader, SourceFacts
from portkit.verification.settings import expect_settings
from portkit.verification.thresholds import MAX_KL

TOP, MOST_ADDED = 32, 256
NOT_CAUSAL = "{} is not a causal language model, so it has no logits to compare."


def _settings(checkpoint: Checkpoint) -> Settings:
    return expect_settings(checkpoint, modeling.default_settings(checkpoint), modeling.attention_window(checkpoint))


def source_facts(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> SourceFacts:
    cls, reason = modeling.model_class(checkpoint), loading.why_no_reference(checkpoint, trust_remote_code)
    parameters = inspect.signature(cls.forward).parameters if cls else {}
    if cls and "input_ids" not in parameters:
        reason = f"{checkpoint.architecture} takes no text."
    chats = list(_render_chats(checkpoint, scratch, trust_remote_code))
    code, takes_positions = "", "position_ids" in parameters
    if not reason and own_code.own_class(checkpoint):
        code = own_code.adopted_message(checkpoint)
        if trust_remote_code and (own_code.needs_trust(checkpoint) or _loads_own_code(checkpoint, scratch)):
            # Such code often sizes its RoPE table by the text's length, and can't look up a position past that.
            code, takes_positions = f"The reference is the checkpoint's own {own_code.own_class(checkpoint)}.", False
    facts = SourceFacts(_settings(checkpoint), chats, reason, takes_positions, code)
    if checkpoint.vocabulary and not checkpoint.vocabulary.text:
        found = other_tokenizers.tokenize(checkpoint, scratch, trust_remote_code)
        probes = [TokenProbe(text=text, ids=ids) for text, ids in found.ids.items()]
        return replace(facts, tokenizer_json=found.tokenizer_json, probes=probes, bos=found.bos)
    return facts


def _loads_own_code(checkpoint: Checkpoint, scratch: Path) -> bool:
    with suppress(loading.Unavailable):
        return loading.is_own_code(loading.load_model(checkpoint, scratch, trust_remote_code=True))
    return False


def _render_chats(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> Iterator[Chat]:
    """Yield the test conversations as text only, since transformers 5 may tokenize differently from tokenizer.json."""
    if not checkpoint.vocabulary or not (chats := list(conversations(checkpoint.vocabulary))):
        return
    tokenizer, named = chat_tokenizer(checkpoint, scratch, trust_remote_code)
    for chat in chats:
        options = {"chat_template": checkpoint.vocabulary.templates[chat.template], "tools": chat.tools or None}
        with suppress(Exception):  # the template refuses this conversation
            text = tokenizer.apply_chat_template(
                chat.messages, tokenize=False, add_generation_prompt=True, **options, **named, **VARIABLES
            )
            yield replace(chat, text=text)


def _load(loader: Loader) -> Any:
    checkpoint, adapter, scratch = loader.checkpoint, loader.adapter, loader.scratch
    model = loading.load_model(checkpoint, scratch, loader.trust_remote_code)
    return loading.load_adapter(model, checkpoint, adapter, scratch) if adapter else model


def _unavailable(error: loading.Unavailable) -> Check:
    raise_if_disk_full(error, "Loading the source in transformers")
    return Check("logits", NOT_RUN if isinstance(error, loading.NoReference) else FAILED, detail=str(error))


def predict(loader: Loader, passages_by_path: dict[Path, Passages]) -> Check | None:
    """Save the source's logits for each set of passages at its path, or return a check that says why there are none."""
    try:
        model = _load(loader)
        if not model.can_generate():
            raise loading.NoReference(NOT_CAUSAL.format(loader.checkpoint.architecture))
        for path, logits in zip(passages_by_path, predictions(model, list(passages_by_path.values())), strict=True):
            np.save(part := path.with_name("unfinished.npy"), np.stack(logits))
            part.replace(path)
    except loading.Unavailable as error:
        check, cure = _unavailable(error), "Without --trust-remote-code, transformers' own class is the reference."
        has_stand_in = loader.trust_remote_code and own_code.is_adopted(loader.checkpoint)
        return replace(check, detail=f"{check.detail} {cure}") if has_stand_in else check
    return None


def continue_greedily(loader: Loader, prompts: list[list[int]], count: int) -> list[list[int]] | Check:
    try:
        return greedy_continuations(_load(loader), prompts, count)
    except loading.Unavailable as error:
        return _unavailable(error)


def compare_layers(loader: Loader, passages: Passages, outputs: dict[int, Path], stack: str) -> dict[int, float]:
    """Return the relative error of each layer's output, over the scored positions of the first passage."""
    model = _load(loader)
    other = {"encoder": "decoder", "decoder": "encoder"}[stack] if model.config.is_encoder_decoder else "none"
    modules = (each for name, each in model.named_modules() if not OTHER_TOWERS.search(name) and other not in name)
    layers = next((each for each in modules if isinstance(each, torch.nn.ModuleList) and len(each) > max(outputs)), ())
    errors = _hook_layers(layers, outputs, passages.first)
    predictions(model, [replace(passages, tokens=passages.tokens[:1])])
    return errors


def _hook_layers(layers: Any, outputs: dict[int, Path], first: int) -> dict[int, float]:
    """Hook the layers, and return a dict that receives each one's relative error when the model runs."""
    errors = {}

    def measure(layer: int, module: Any, inputs: Any, output: Any) -> None:
        source = (output[0] if isinstance(output, tuple) else output).float().numpy()
        if (gguf := np.fromfile(outputs[layer], np.float32)).size == source.size and source.ndim <= 3:
            expected, actual = (each.reshape(-1, source.shape[-1])[first:] for each in (source, gguf))
            errors[layer] = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    for layer in outputs if layers else ():
        layers[layer].register_forward_hook(partial(measure, layer))
    return errors


def vectors(loader: Loader, request: Vectors) -> list[list[float]] | Check:
    def run_sample(sample: TextSample) -> Any:
        if request.kind == kind.EMBEDDING:
            return sentences.embedding(loader.checkpoint, model, sample.ids)
        types = [int(i >= (sample.second_from or len(sample.ids))) for i in range(len(sample.ids))]
        return sentences.scores(model, sample.ids, types, request.words)

    try:
        model = _load(loader)
        return [each.tolist() for each in run_together([partial(run_sample, each) for each in request.samples])]
    except loading.Unavailable as error:
        return _unavailable(error)
    except Exception as error:
        raise_if_disk_full(error, "Loading the source in transformers")
        return Check("logits", FAILED, detail=f"transformers can't run the source: {first_line(error)}")


def embed_image(loader: Loader, folder: Path, tile: tuple[int, ...]) -> tuple[Any, dict[int, float]] | Check:
    """Return the embeddings for the pixels that libmtmd saved in `folder`, and each layer's relative error."""
    paths = dict(sorted((int(path.name.partition("-")[2]), path) for path in folder.glob("layer_out-*")))
    try:
        model = _load(loader)
        pixels = torch.from_numpy(np.fromfile(folder / "pixels", np.float32)).reshape(-1, *tile[::-1])
        errors = _hook_layers(images.layers(model, len(paths)), paths, 0)
        with torch.no_grad():
            return images.embeddings(loader.checkpoint, model, pixels).numpy(), errors
    except Exception as error:
        raise_if_disk_full(error, "Loading the source in transformers")
        return Check(
            "image", NOT_RUN, detail=f"portkit can't hand an image to this tower in transformers: {first_line(error)}"
        )


def make_oracle(loader: Loader, corpus: str, task_fields: dict[str, Any]) -> Oracle:
    """Return the source's oracle. `task_fields` are fields that the tasks computed; with vectors, it has no logits."""
    checkpoint = loader.checkpoint
    assert checkpoint.vocabulary
    tokens, expected = expect_tokens(checkpoint, most_added=MOST_ADDED), _settings(checkpoint)
    new_oracle = partial(
        Oracle,
        made_with=f"transformers {transformers.__version__}, float32",
        quantized_source=bool(quantized_modules(checkpoint)),
        max_kl=MAX_KL,
        tokens=tokens,
        settings=expected,
        **task_fields,
    )
    if "vectors" in task_fields:
        return new_oracle()
    context = min(CONTEXT, expected.context_length or CONTEXT)
    bos = checkpoint.settings["decoder_start_token_id"] if checkpoint.settings.get("is_encoder_decoder") else tokens.bos
    ids = checkpoint.vocabulary.tokenizer.encode(corpus, add_special_tokens=False).ids
    ids = ids if bos is None else [bos, *ids]
    chunks = (passages := Passages.cut(ids, bos, context, CHUNKS)).tokens
    model = _load(loader)
    exact = log_probabilities(np.concatenate(predictions(model, [passages])[0]))
    following = [token for chunk in chunks for token in chunk[context // 2 + 1 :]]
    clipped = log_probabilities(exact, CLIP)
    order = np.argsort(-clipped, axis=-1, kind="stable")[:, :TOP]
    for top in range(TOP, 0, -4):
        logits = StoredLogits(
            corpus=corpus,
            context=context,
            tokens=chunks,
            top_ids=order[:, :top].tolist(),
            top_log_probabilities=np.take_along_axis(clipped, order[:, :top], -1).round(4).tolist(),
            perplexity=round(float(np.exp(-exact[np.arange(len(exact)), following].mean(dtype=np.float64))), 4),
        )
        oracle = new_oracle(logits=logits)
        if len(oracle.text()) < MAX_BYTES:
            break
    return oracle
