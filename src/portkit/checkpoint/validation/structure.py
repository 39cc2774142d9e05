"""Checks a checkpoint's configs, tokenizer files and tensor headers for faults, without loading torch."""

import math
import re
from collections import defaultdict

from portkit.checkpoint import Adapter, Checkpoint, reranking
from portkit.checkpoint.quantization import decoded
from portkit.checkpoint.sentence_modules import SETTINGS
from portkit.checkpoint.validation.limits import check_depth, check_limits
from portkit.checkpoint.validation.quantized import check_quantization
from portkit.checkpoint.weights import ADAPTER_WEIGHTS
from portkit.checks import Findings
from portkit.errors import list_some
from portkit.system.processes import shell_join

VOCABULARY_FILES = re.compile(r"tokenizer\.json|.*vocab.*|tekken\.json|.*\.(model|tiktoken|jsonl)")
NO_VOCABULARY = "has no tokenizer.json or other vocabulary file. Download it, or save the tokenizer into that folder."
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.+)")
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def check_settings(checkpoint: Checkpoint, findings: Findings, applied: Adapter | None = None) -> None:
    """Run the checks that need no weights, before any download. `applied` is the adapter that the user named."""
    source = checkpoint.source
    architectures = checkpoint.config.get("architectures") or []
    if not isinstance(architectures, list) or not all(isinstance(name, str) for name in architectures):
        findings.refuse(
            f'config.json: architectures must be a list of names, such as ["LlamaForCausalLM"], not {architectures!r}.'
        )
    check_limits(checkpoint, findings, widths=False)
    with findings.collecting():
        _check_modules(checkpoint, findings)
    findings.ran("adapter")
    if "tokenizer_config.json" in source.names and not has_vocabulary(checkpoint):
        findings.refuse(f"{source.label} {NO_VOCABULARY}", "tokenizer")
    adapter = next((name for name in ADAPTER_WEIGHTS if name in source.names), None)
    merging = applied is not None and applied.source.is_same(source)
    if adapter and not merging and "adapter_config.json" in source.names:
        folder = shell_join(source.label)
        findings.refuse(
            f"An unmerged adapter ({adapter}) lies beside the weights, and transformers would apply it. "
            f"Merge it with `portkit convert {folder} --merge-lora {folder}`, or move it away.",
            "adapter",
        )
    elif adapter and not merging:
        findings.warn(f"{adapter} has no adapter_config.json, so it can't be applied. It is left out.")


def _check_modules(checkpoint: Checkpoint, findings: Findings) -> None:
    if "modules.json" not in checkpoint.files:
        return
    findings.ran("modules")
    sentence, faults = checkpoint.sentence, []
    if reranking.logit_score(checkpoint):
        _check_logit_score(checkpoint, findings)
        return
    if sentence.pooling and sentence.pooling_type is None:
        findings.refuse(
            f"modules.json has the pooling {' + '.join(sentence.pooling)}, and llama.cpp has only mean, cls and "
            "lasttoken. To pool the tokens' vectors yourself, convert it without modules.json."
        )
    last = sentence.after[:-1] if sentence.normalises else sentence.after
    for module in (*sentence.before, *(each for each in last if each.kind != "Dense")):
        if module.kind != "Dropout":
            faults.append(f"a {module.kind} module ({module.path}), which llama.cpp can't run there")
    for module in sentence.of("Dense"):
        if not module.weights(checkpoint.source.names):
            findings.refuse(f"The Dense module {module.path} has no weights. Download them.")
        elif extra := module.beyond_linear(bool(sentence.pooling)):
            faults.append(f"a Dense module ({module.path}) with {extra}, and llama.cpp's are only linear")
    for fault in faults:
        findings.refuse(f"modules.json has {fault}, so the embeddings would be wrong.", "modules")
    if SETTINGS in checkpoint.files and SETTINGS not in checkpoint.texts:
        findings.warn(f"{SETTINGS} is damaged, so any prompts that this model needs are unknown. Download it again.")
    if not sentence.pools_prompt and sentence.pooling != ("lasttoken",):
        findings.refuse(
            "The pooling has include_prompt = false, and llama.cpp pools a prompt's tokens too, so prompted texts "
            "would get wrong vectors. Override this only if you use no prompts.",
            "modules",
        )


def _check_logit_score(checkpoint: Checkpoint, findings: Findings) -> None:
    tokens, rows = reranking.named_tokens(checkpoint), checkpoint.settings.get("vocab_size", math.inf)
    if not reranking.can_score(checkpoint):
        findings.refuse(
            f"modules.json has a LogitScore module, and llama.cpp scores by logits only in Qwen3, not in "
            f"{checkpoint.architecture}. Override this for a language model whose logits you read yourself.",
            "modules",
        )
    elif not tokens or not all(type(token) is int and 0 <= token < rows for token in tokens):
        findings.refuse("The LogitScore module needs a true_token_id, and ids within the vocabulary. Fix its config.")


def has_vocabulary(checkpoint: Checkpoint) -> bool:
    return any(map(VOCABULARY_FILES.fullmatch, checkpoint.source.names))


def why_no_tensors(checkpoint: Checkpoint) -> str:
    """Return the reason why a checkpoint has no tensors to check."""
    if checkpoint.unrecognised:
        return "The weights are not in transformers' layout."
    return (
        "The .bin weights have no header to read without downloading them."
        if checkpoint.headers_only
        else "No weights were read."
    )


def check_tensors(checkpoint: Checkpoint, findings: Findings) -> None:
    if wrapped := next((name for name in checkpoint.tensors if ".base_layer." in name or ".lora_A." in name), None):
        findings.refuse(
            f"{wrapped} shows a PEFT model that was saved without merging. Call merge_and_unload() before saving, "
            "or save the adapter alone, and give that folder to `portkit convert`."
        )
        return
    check_limits(checkpoint, findings)
    if not checkpoint.tensors:
        findings.not_run(why_no_tensors(checkpoint), "quantization", "tokenizer")
        return
    check_depth(checkpoint, findings)
    check_quantization(checkpoint, findings)
    _check_experts(floats := decoded(checkpoint), findings)
    _check_vocabulary(floats, findings)


def _check_experts(checkpoint: Checkpoint, findings: Findings) -> None:
    groups: dict[tuple[str, str], set[int]] = defaultdict(set)
    for name in checkpoint.tensors:
        if (match := EXPERT.fullmatch(name)) and match[3].endswith(("weight", "weight_packed")):
            groups[match[1], match[3].removesuffix("_packed")].add(int(match[2]))
    counts: dict[str, int] = defaultdict(int)
    for (layer, _), expert_ids in groups.items():
        counts[layer] = max(counts[layer], min(max(expert_ids) + 1, 100_000))
    # Layers may differ in size, so the config's count holds only where some layer reaches it.
    configured = next((checkpoint.settings[key] for key in EXPERT_COUNTS if checkpoint.settings.get(key)), None)
    uniform = configured in counts.values() and "block_configs" not in checkpoint.settings
    missing = [
        f"{layer}.{expert}.{part}"
        for (layer, part), expert_ids in groups.items()
        for expert in range(configured if uniform and configured else counts[layer])
        if expert not in expert_ids
    ]
    if missing:
        findings.refuse(f"Missing expert tensors: {list_some(missing)}. Download the checkpoint again.", "shapes")


def _check_vocabulary(checkpoint: Checkpoint, findings: Findings) -> None:
    vocabulary, embeddings = checkpoint.vocabulary, checkpoint.embeddings or checkpoint.head
    if not vocabulary or not embeddings or len(shape := checkpoint.tensors[embeddings].shape) != 2:
        findings.not_run("No table of token embeddings was found to compare the vocabulary with.", "tokenizer")
        return
    rows, advice = shape[0], "Call resize_token_embeddings() and save again, or restore the model's own tokenizer."
    if rows != checkpoint.settings.get("vocab_size"):
        # Either the config is wrong, which the shapes will show, or this is not the token table.
        findings.not_run(f"{embeddings} doesn't have the config's vocab_size of rows.", "tokenizer")
        return
    findings.ran("tokenizer")
    without_row = [token for token in vocabulary.added if token["id"] >= rows]
    names = list_some(f"{token['content']} (id {token['id']})" for token in without_row)
    if vocabulary.base_size > rows:
        tokens = vocabulary.document()["model"]["vocab"]
        first = (
            next((text for text, i in tokens.items() if i == rows), "") if isinstance(tokens, dict) else tokens[rows][0]
        )
        findings.refuse(
            f"tokenizer.json has {vocabulary.base_size:,} tokens, but {embeddings} has {rows:,} rows, so the tokens "
            f"from {first!r} on have none. {advice}",
            "tokenizer",
        )
    elif any(token["id"] in vocabulary.stops[:1] for token in without_row):
        findings.refuse(f"The stop token is among those with no row in {embeddings}: {names}. {advice}", "tokenizer")
    elif without_row:
        findings.warn(f"No row in {embeddings} for the added token {names}, so it is left out of the vocabulary.")
