"""Detects a checkpoint's kind (text generation, embedding, reranker, ...) and its vision and audio towers."""

import json
import re
from collections.abc import Collection
from typing import Any

from portkit.checkpoint import reranking
from portkit.checkpoint.model import OTHER_TOWERS, Checkpoint
from portkit.checkpoint.sentence_modules import RANK
from portkit.gguf_file.model import GgufModel

GENERATION, ENCODER_DECODER = "text generation", "encoder-decoder"
EMBEDDING, RERANKER, CLASSIFIER = "embedding", "reranker", "classifier"
ADAPTER, PROJECTOR, NO_MODEL = "adapter", "projector", "no model"  # GGUFs that don't run by themselves
VISION, AUDIO = "vision", "audio"
SCORING = (RERANKER, CLASSIFIER)

LOST_HEAD = (
    "{} has a head that gives scores, as a reward model or a classifier does, and llama.cpp has no place for it. "
    "The file would give no scores; run this model in transformers."
)
TASK_HEAD = re.compile(r"For(Sequence|Token)Classification|Reward|ForQuestionAnswering|ForMultipleChoice")
PAIR_LABELS = re.compile(r"entail|paraphrase|duplicate|equivalent|relevant|similar|match|^label_\d+$", re.IGNORECASE)
TOWERS = {
    VISION: re.compile(r"vis(ual|ion)|^(model\.)?(vit|vpm|siglip2?)\."),
    AUDIO: re.compile(r"audio|whisper|conformer|sound_|speech_"),
}


def kind_of(checkpoint: Checkpoint, written: Collection[str] = ()) -> str:
    """Return the kind of the checkpoint's language model. `written` names its GGUF's tensors, if they are known."""
    if checkpoint.gguf:
        return kind_of_file(checkpoint.gguf)
    if checkpoint.sentence.pooling:
        return EMBEDDING
    if has_task_head(checkpoint):
        return RERANKER if len(labels(checkpoint)) == 1 else CLASSIFIER
    if reranking.is_reranker(checkpoint):
        return RERANKER
    has_head = "cls.output.weight" in written or ("cls.weight" in written and "classifier.weight" in checkpoint.tensors)
    if has_head and not reranking.can_score(checkpoint):
        return RERANKER  # the converter found a head that the architecture doesn't name
    if checkpoint.sentence.of("Dense") or _is_encoder(checkpoint):
        return EMBEDDING
    return ENCODER_DECODER if any(name.startswith("dec.") for name in written) else GENERATION


def kind_of_file(model: GgufModel) -> str:
    """Return the kind of model in a GGUF, whoever made it."""
    header, stacks = model.header, {name.partition(".")[0] for name in model.tensors}
    if header.metadata.get("general.type") == "adapter":
        return ADAPTER
    if header.metadata.get("general.architecture") == "clip":
        return PROJECTOR
    if not model.tensors or "tokenizer.ggml.model" not in header.metadata:
        return NO_MODEL
    if header.setting("pooling_type") == RANK or "cls.output.weight" in model.tensors:
        classes = header.setting("classifier.output_labels")
        has_classes = isinstance(classes, list) and classes[1:]
        return CLASSIFIER if has_classes and "tokenizer.chat_template.rerank" not in header.metadata else RERANKER
    if "dec" in stacks:
        return ENCODER_DECODER
    is_encoder = header.setting("attention.causal") is False or "enc" in stacks
    return EMBEDDING if is_encoder or header.setting("pooling_type") else GENERATION


def has_task_head(checkpoint: Checkpoint) -> bool:
    return bool(TASK_HEAD.search(checkpoint.architecture))


def _is_encoder(checkpoint: Checkpoint) -> bool:
    name, settings, vocabulary = checkpoint.architecture, checkpoint.settings, checkpoint.vocabulary
    if name.endswith(("ForMaskedLM", "ForPreTraining", "EncoderModel")):
        return True
    if not name.endswith("Model") or name.endswith("LMHeadModel") or settings.get("is_encoder_decoder"):
        return False
    adds_special_tokens = bool(vocabulary and vocabulary.text and all(vocabulary.wrapping()))
    return adds_special_tokens or "type_vocab_size" in settings or bool(settings.get("use_bidirectional_attention"))


def labels(checkpoint: Checkpoint) -> list[str]:
    """Return the checkpoint's class labels. The default is two, which transformers omits from a config."""
    if isinstance(id2label := checkpoint.config.get("id2label"), dict) and id2label:
        return [str(id2label[key]) for key in sorted(id2label, key=lambda key: (len(key), key))]
    count = checkpoint.config.get("num_labels")
    return [f"LABEL_{number}" for number in range(count if type(count) is int and 0 < count < 10**6 else 2)]


def scores_pairs(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint's head scores a pair of texts. Generic labels (LABEL_0) count as yes."""
    marked = any(key.startswith(("sbert_ce_", "sentence_transformers")) for key in checkpoint.config)
    names = labels(checkpoint)
    return marked or "modules.json" in checkpoint.files or len(names) == 1 or any(map(PAIR_LABELS.search, names))


def second_type(checkpoint: Checkpoint) -> int:
    """Return the token type id that the checkpoint gives the second text of a pair."""
    vocabulary, count = checkpoint.vocabulary, checkpoint.settings.get("type_vocab_size")
    if type(count) is not int or count < 2:
        return 0
    inputs = json.loads(checkpoint.texts.get("tokenizer_config.json", "{}")).get("model_input_names")
    if isinstance(inputs, list) and "token_type_ids" not in inputs:
        return 0
    return min(vocabulary.pairing().second_type, count - 1) if vocabulary and vocabulary.text else 1


def towers(checkpoint: Checkpoint) -> list[str]:
    """Return the towers (vision, audio) for which the checkpoint has weights."""
    nested = any(isinstance(value, dict) and OTHER_TOWERS.search(key) for key, value in checkpoint.config.items())
    names = checkpoint.tensors if nested or any(map(OTHER_TOWERS.search, checkpoint.tensors)) else ()
    return [kind for kind, pattern in TOWERS.items() if any(map(pattern.search, names))]


def describe_kind(kind: str, tower_names: list[str]) -> str:
    return f"{kind}, with {' and '.join(tower_names)}" if tower_names else kind


def image_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint's image processor settings, preferring transformers 5's nested ones to version 4's file."""
    old, processor = (json.loads(checkpoint.texts.get(f"{n}_config.json", "{}")) for n in ("preprocessor", "processor"))
    return dict(nested if isinstance(nested := processor.get("image_processor"), dict) else old)
