"""Inspects a PEFT adapter's config and tensor headers, and refuses what a GGUF adapter can't express."""

import re

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.model import EMBEDDINGS, OTHER_TOWERS
from portkit.checkpoint.patterns import Patterns
from portkit.checks import Findings
from portkit.errors import list_some

MERGE = "Merge it into its base instead: run `portkit convert` in place of `portkit convert-lora`."
PAIR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_(?:embedding_([AB])|([AB])\.weight)")
# Options that are handled, or that don't affect what a trained adapter computes.
HARMLESS = {
    "alora_invocation_tokens", "alpha_pattern", "auto_mapping", "base_model_name_or_path", "ensure_weight_tying",
    "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "invocation_string",
    "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_config", "megatron_core",
    "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config",
    "target_modules", "target_parameters", "task_type", "use_rslora",
}  # fmt: skip
FEATURES = {
    "use_dora": "DoRA (use_dora)",
    "modules_to_save": "whole trained modules (modules_to_save)",
    "bias": "trained biases (bias)",
    "lora_bias": "trained biases (lora_bias)",
    "trainable_token_indices": "trained token embeddings (trainable_token_indices)",
    "layer_replication": "replicated layers (layer_replication)",
}
# The other initialisations (PiSSA and the like) modify the base model's weights.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
INITIALISATIONS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "astra": "Astra",
    "lora": "LoRA-GA",
}


def pairs(adapter: Adapter) -> dict[str, dict[str, str]]:
    """Return the names of the lora_A and lora_B tensors of each adapted module, as {module: {"A": ..., "B": ...}}."""
    by_module: dict[str, dict[str, str]] = {}
    for match in filter(None, map(PAIR.fullmatch, adapter.tensors)):
        by_module.setdefault(match[1], {})[match[2] or match[3]] = match[0]
    return by_module


def is_activated(adapter: Adapter) -> bool:
    """Return whether this is an activated LoRA (aLoRA), which applies only from its invocation tokens on."""
    return bool(adapter.config.get("alora_invocation_tokens") or adapter.config.get("invocation_string"))


def is_plain(adapter: Adapter) -> bool:
    """Return whether the adapter has only LoRA pairs that add to the base's weights."""
    check_adapter(adapter, findings := Findings())
    return not findings.problems


def vocabulary_rows(tuned: Checkpoint, adapter: Adapter) -> int | None:
    """Return the fine-tune's vocabulary size, if the adapter shows it. `tuned` is the base plus the new tokenizer."""
    for name, info in adapter.tensors.items():
        plain = re.sub(r"\.(base_layer|modules_to_save|token_adapter)", "", name)
        if EMBEDDINGS.search(plain) and not OTHER_TOWERS.search(plain) and len(info.shape) == 2:
            return info.shape[0]
    indices = adapter.config.get("trainable_token_indices") or adapter.config.get("token_indices") or []
    lists = (each for each in (indices.values() if isinstance(indices, dict) else [indices]) if isinstance(each, list))
    trained = [index for each in lists for index in each if type(index) is int]
    if not trained or max(trained) < tuned.settings.get("vocab_size", 0):
        return None
    return 1 + max(trained + [token["id"] for token in (tuned.vocabulary.added if tuned.vocabulary else ())])


def check_adapter(adapter: Adapter, findings: Findings) -> None:
    config, features = adapter.config, []
    if config.get("peft_type", "LORA") != "LORA":
        findings.refuse(f"This is a {config['peft_type']} adapter, and GGUF holds only LoRA. {MERGE}")
        return
    for key in ("r", "lora_alpha"):
        if type(config.get(key)) not in (int, float) or config[key] <= 0:
            findings.refuse(
                f"adapter_config.json: {key} must be a positive number, but is {config.get(key)!r}. Fix it."
            )
    for key in ("rank_pattern", "alpha_pattern"):
        try:
            for expression, value in (config.get(key) or {}).items():
                Patterns({expression: float(value)})
        except (re.error, AttributeError, TypeError, ValueError):
            findings.refuse(f"adapter_config.json: {key} must map regular expressions to numbers. Fix it.")
    if config.get("invocation_string") and not config.get("alora_invocation_tokens"):
        findings.refuse(
            "This aLoRA has only an invocation_string, which peft doesn't read. Add its token ids to "
            "adapter_config.json, as alora_invocation_tokens."
        )
    if (init := config.get("init_lora_weights", True)) not in (*PLAIN_INITIALISATIONS, None):
        name = INITIALISATIONS.get(str(init).split("_")[0].lower(), init)
        features.append(f"{name} (init_lora_weights = {init}), which needs modified base weights")
    for key, value in config.items():
        if key not in HARMLESS and value and value != "none":
            features.append(FEATURES.get(key, f"the option {key}, which portkit doesn't know"))
    # peft saves a targeted embedding's unchanged base_layer too.
    others = [name for name in adapter.tensors if not PAIR.fullmatch(name) and ".base_layer.weight" not in name]
    if others and not features:
        features.append(f"whole tensors ({list_some(others, 2)})")
    for feature in features:
        findings.refuse(f"A GGUF adapter can't express {feature}. {MERGE}")
    for module, pair in pairs(adapter).items():
        shapes = [adapter.tensors[pair[half]].shape for half in sorted(pair)]
        if len(shapes) != 2:
            findings.refuse(f"{module} has only one of lora_A and lora_B. Save or download the adapter again.")
        elif len(shapes[0]) != 2 or len(shapes[1]) != 2:
            findings.refuse(f"A GGUF adapter can't express LoRA on a convolution ({module}). {MERGE}")
        elif shapes[0][0] != shapes[1][1]:
            findings.refuse(f"{pair['A']} and its B disagree on the rank: {shapes}. Save the adapter again.")
