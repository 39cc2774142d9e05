"""Finds out whether a checkpoint's model is defined by Python code of its own, which its auto_map names."""

from portkit.checkpoint import kind, reranking
from portkit.checkpoint.model import Checkpoint
from portkit.upstream import quirks

AUTO_CLASSES = {kind.EMBEDDING: "AutoModel"} | dict.fromkeys(kind.SCORING, "AutoModelForSequenceClassification")
WHOLE_MODELS = ("AutoModelForImageTextToText", "AutoModelForVision2Seq", "AutoModelForSeq2SeqLM", "AutoModel")


def auto_class(checkpoint: Checkpoint) -> str | None:
    """Return the key of auto_map through which transformers would load the model, or None if it uses its own class."""
    if not isinstance(classes := checkpoint.config.get("auto_map"), dict):
        return None
    models = {key: name for key, name in classes.items() if key.startswith("AutoModel") and isinstance(name, str)}
    model_kind = kind.GENERATION if reranking.is_reranker(checkpoint) else kind.kind_of(checkpoint)
    usual = AUTO_CLASSES.get(model_kind, "AutoModelForCausalLM")
    named = (key for key, name in models.items() if name.rpartition(".")[2] == checkpoint.architecture)
    return next((key for key in (usual, *named, *WHOLE_MODELS) if key in models), None)


def own_class(checkpoint: Checkpoint) -> str | None:
    """Return the model's own class as auto_map spells it, such as modeling_x.XForCausalLM, or None."""
    return checkpoint.config["auto_map"][key] if (key := auto_class(checkpoint)) else None


def is_adopted(checkpoint: Checkpoint) -> bool:
    """Return whether its own class has the names of a publisher's code that transformers has since adopted."""
    file, _, name = (own_class(checkpoint) or "").rpartition("--")[2].rpartition(".")
    family, own_family = (
        each.lower().partition("for")[0].removesuffix("model") for each in (checkpoint.architecture, name)
    )
    return family == own_family and file in quirks.ADOPTED_CODE.get(family, ())


def needs_trust(checkpoint: Checkpoint) -> bool:
    """Return whether only the checkpoint's own code says what the model computes."""
    return bool(own_class(checkpoint)) and not is_adopted(checkpoint)


def untrusted_message(checkpoint: Checkpoint) -> str:
    return (
        f"config.json's auto_map says that this model is defined by its own code, {own_class(checkpoint)}. "
        "Read that code, and if you trust it, give --trust-remote-code: the file is then compared with it."
    )


def adopted_message(checkpoint: Checkpoint) -> str:
    return (
        f"auto_map names {own_class(checkpoint)}, which was not run. transformers adopted this family from its "
        "publisher's code, so transformers' class stands for it."
    )
