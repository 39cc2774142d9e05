"""Reads a LoRA adapter, and the parts of its base model that are needed to convert it."""

from dataclasses import replace
from pathlib import Path

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import MERGE, check_adapter
from portkit.checkpoint.card import card_text, front_matter
from portkit.checkpoint.mlx import in_transformers_layout
from portkit.checkpoint.quantization import decoded, stays_quantized, without_quantization
from portkit.checkpoint.read import read_adapter, read_settings, with_weights
from portkit.checkpoint.small_files import GENERATION, is_tokenizer_file
from portkit.checkpoint.source import Source
from portkit.checkpoint.tuning import with_adapters_tokenizer
from portkit.checkpoint.validation.limits import check_limits
from portkit.checkpoint.weights import LEFTOVERS, WEIGHT_SUFFIXES
from portkit.checks import Findings
from portkit.conversion.target import open_base
from portkit.conversion.trainer_layouts import without_wrapper_class
from portkit.errors import InputError, list_some
from portkit.options import Options


def read_with_base(source: Source, options: Options, findings: Findings, scratch: Path) -> Checkpoint:
    """Read an adapter and its base. `scratch` has to last as long as the base's tensors are read."""
    adapter = read_adapter(source, findings)
    check_adapter(adapter, findings)
    findings.raise_problems()
    if options.model_name:  # upstream's adapter script has no flag for it, but reads the card
        fields, body = front_matter(adapter.texts.get("README.md", ""))
        card = card_text(fields | {"name": options.model_name}, body)
        adapter = replace(adapter, texts=adapter.texts | {"README.md": card})
    checkpoint = _read_base(open_base(adapter.config, options), adapter, findings, scratch)
    _check_chat_format(checkpoint, adapter, findings)
    return checkpoint if options.upstream else without_wrapper_class(checkpoint, findings)


def _check_chat_format(base: Checkpoint, adapter: Adapter, findings: Findings) -> None:
    """Refuse an adapter that has a new chat template or new tokens. A GGUF adapter can't override the base's."""
    if not any(is_tokenizer_file(name) or name == GENERATION for name in adapter.files):
        return
    names = tuple(name for name in base.source.names if is_tokenizer_file(name) or name in ("config.json", GENERATION))
    base_settings = read_settings(replace(base.source, names=names), Findings())
    try:
        original, adapted = base_settings.vocabulary, with_adapters_tokenizer(base_settings, adapter).vocabulary
    except InputError:  # converting an adapter doesn't need these files
        return
    if not original or not adapted:
        return
    token_texts = {token["id"]: token["content"] for token in adapted.added}
    stops = [token_texts.get(stop, f"id {stop}") for stop in adapted.stops if stop not in original.stops]
    new = ["chat template"] * any(text != original.templates.get(name) for name, text in adapted.templates.items())
    new += [f"stop token ({list_some(stops)})"] * bool(stops)
    if original.text and adapted.text:
        known = [*stops, adapted.named.get("pad_token")]  # trainers add a pad token, and never train on it
        added = [
            text for i, text in token_texts.items() if original.tokenizer.token_to_id(text) != i and text not in known
        ]
        new += [f"token ({list_some(added)})"] * bool(added)
        new += ["start token"] * (adapted.wrapping()[0] not in ([], original.wrapping()[0]))
    what = f"The adapter's folder has a {' and a '.join(new)}"
    loss = f"A GGUF adapter can't carry that, so llama.cpp would use the base's. {MERGE}"
    if new and any(map(is_tokenizer_file, names)):
        findings.refuse(f"{what} that the base doesn't have. {loss}", "adapter")
    elif new:  # most trainers save the base's own tokenizer with the adapter
        findings.warn(f"{what} that the base's folder doesn't show. Is it new? {loss}")


def _read_base(source: Source, adapter: Adapter, findings: Findings, scratch: Path) -> Checkpoint:
    """Read the base's config, and the headers of its weights if they are on disk or have to be compared with."""
    only_config = replace(source, names=tuple(name for name in source.names if name == "config.json"))
    base = read_settings(only_config, findings)
    if base.unrecognised:
        findings.refuse(f"The base {base.unrecognised}")
    check_limits(base, findings)
    findings.raise_problems()
    adapter = replace(adapter, base_is_quantized=stays_quantized(base))
    config = without_quantization(base.config)  # the base's quantization doesn't affect the adapter
    stored, base = base, replace(base, source=source, vocabulary=None).with_config(config)
    weights = [name for name in source.names if name.endswith(WEIGHT_SUFFIXES) and not LEFTOVERS.fullmatch(name)]
    weights = [name for name in weights if name.endswith(".safetensors") and "/" not in name] or weights
    saves_layers = any(name.endswith(".base_layer.weight") for name in adapter.tensors)
    if weights and (saves_layers or all(map(source.is_here, weights))):
        # The config is enough, so broken weights only warn. All are then ignored: a partial set would mislead.
        with_tensors, weight_findings = stored, Findings()
        with weight_findings.collecting():
            with_tensors = with_weights(replace(stored, source=source), weight_findings, stream=scratch)
        with weight_findings.collecting():
            with_tensors = in_transformers_layout(decoded(with_tensors))
        for problem in weight_findings.problems:
            findings.warn(f"The base's weights are left out, so only its config is checked. {problem}")
        base = base if weight_findings.problems else replace(base, tensors=with_tensors.tensors)
    return replace(base, adapter=adapter)
