"""Checks a checkpoint's tensor names and shapes against its config, using a model on the meta device."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.model import OTHER_TOWERS, text_level
from portkit.checkpoint.quantization import decoded_shapes
from portkit.checkpoint.validation.limits import LAYER_COUNTS
from portkit.checkpoint.validation.structure import why_no_tensors
from portkit.checks import Findings
from portkit.errors import first_line, list_some
from portkit.reference import modeling

Shapes = dict[str, tuple[int, ...]]
SECONDS_TO_EXPLAIN = 20
LAYER = re.compile(r"\.(\d+)\.")


def check_shapes(checkpoint: Checkpoint, findings: Findings, towers: bool = False) -> None:
    """Check the language model's tensors against the config or, with `towers`, those of the vision and audio towers."""
    if not checkpoint.tensors or not (cls := modeling.model_class(checkpoint)):
        findings.not_run(
            modeling.unknown_architecture_message(checkpoint) if checkpoint.tensors else why_no_tensors(checkpoint),
            "shapes",
        )
        return
    own_code = "auto_map" in checkpoint.config  # its layout may differ from transformers' class of the same name
    try:
        config = modeling.load_config(modeling.raw_config(checkpoint), findings.warn)
        modeling.weightless(cls, config)
    except Exception as error:
        message = f"config.json does not describe a valid {checkpoint.architecture}: {first_line(error)}"
        if own_code or isinstance(error, ImportError):
            findings.warn(f"{message}. The tensors were not checked against it.")
            findings.not_run(f"{message}.", "shapes")
        else:
            findings.refuse(f"{message}. Fix it{_rope_hint(checkpoint, error)}.", "shapes")
        return
    try:
        stored = decoded_shapes(modeling.align_prefixes(checkpoint))
        model, report = modeling.load_weightless(cls, config, stored)
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate" in str(error):
            cure = "Look for a count in it that is far too large, or free some memory"
            findings.refuse(f"Checking the tensors against config.json ran out of memory. {cure}.", "shapes")
            return
        findings.warn(reason := f"The tensors could not be checked against config.json: {first_line(error)}")
        findings.not_run(reason, "shapes")
        return
    expected = _shapes(model)
    relevant = {name for name in used_parameters(model, checkpoint) if bool(OTHER_TOWERS.search(name)) == towers}
    unsized = {_module_key(name) for name, shape in stored.items() if shape is None}
    missing = sorted(name for name in relevant.intersection(report["missing_keys"]) if _module_key(name) not in unsized)
    if (own_code or towers) and missing and report["unexpected_keys"]:
        findings.not_run(f"The tensors are named differently than in transformers' {cls.__name__}.", "shapes")
        return
    findings.ran("shapes")
    explain = _Explainer(checkpoint, cls, expected)
    _report_mismatches(report["mismatched_keys"], relevant, stored, explain, findings)
    _report_missing(missing, model, checkpoint, explain, findings)
    if not towers:
        _report_surplus(sorted(report["unexpected_keys"]), checkpoint, explain, findings)


def purpose(checkpoint: Checkpoint, tensor: str) -> tuple[bool, str] | None:
    """Return whether transformers uses `checkpoint`'s stored `tensor`, and the settings that require it, or None.

    None means that transformers can't tell.
    """
    try:
        cls, config = modeling.model_class(checkpoint), modeling.load_config(modeling.raw_config(checkpoint))
        stored = decoded_shapes(modeling.align_prefixes(checkpoint))
        (name,) = (name for name in stored if modeling.short(name) == modeling.short(tensor))
        # Load it alone: whatever is then not missing came from it, however transformers renames it.
        model, report = modeling.load_weightless(cls, config, {name: stored[name]})
        expected = _shapes(model)
        filled = sorted(expected.keys() - set(report["missing_keys"]) - _never_missing(cls, config, expected))
    except Exception:
        return None
    if report["unexpected_keys"]:
        return None if "auto_map" in checkpoint.config else (False, "")  # the checkpoint's own code may use it
    return (True, _Explainer(checkpoint, cls, expected).keys(filled[0])) if filled else None


def _never_missing(cls: Any, config: Any, expected: Shapes) -> set[str]:
    """Return the tensors that transformers never reports as missing."""
    return expected.keys() - set(modeling.load_weightless(cls, config, {"none": (1,)})[1]["missing_keys"])


def _module_key(name: str) -> str:
    """Return a key that is the same for a tensor's stored and loaded names. A layer's experts share one key."""
    return re.sub(r"\w+\.experts\..*", "experts", modeling.short(name))


def _rope_hint(checkpoint: Checkpoint, error: Exception) -> str:
    name = checkpoint.rope["rope_type"]
    return f": {name} is not a known rope type" if isinstance(error, KeyError) and error.args[:1] == (name,) else ""


def _shapes(model: Any) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def used_parameters(model: Any, checkpoint: Checkpoint) -> set[str]:
    """Return the parameters that llama.cpp needs. It needs a pooler or a task head only if the model gives scores."""
    if kind.kind_of(checkpoint) in kind.SCORING:
        return {name for name, _ in model.named_parameters(remove_duplicate=False)}
    names = {name for name, _ in model.named_parameters(remove_duplicate=False) if "pooler" not in name}
    if model.base_model is model or (model.can_generate() and "modules.json" not in checkpoint.files):
        return names
    return {name for name in names if name.startswith(f"{model.base_model_prefix}.")}


class _Explainer:
    """Finds the config keys behind a tensor by changing each in turn and seeing whether the tensor changes."""

    def __init__(self, checkpoint: Checkpoint, cls: Any, expected: Shapes) -> None:
        self.checkpoint, self.cls, self.expected = checkpoint, cls, expected
        self.variants: dict[str, Shapes] | None = None

    def _variants(self) -> Iterator[tuple[str, Shapes]]:
        deadline = time.monotonic() + SECONDS_TO_EXPLAIN
        for key, value in text_level(self.checkpoint.config).items():
            numbers_layers = key.endswith("_layers") and isinstance(value, list) and bool(value)
            if not (type(value) in (int, bool) or numbers_layers) or key.endswith("_id") or key in LAYER_COUNTS:
                continue
            if time.monotonic() > deadline:
                return
            raw = modeling.raw_config(self.checkpoint)
            text_level(raw)[key] = [] if numbers_layers else (not value) if isinstance(value, bool) else 2 * value or 1
            with suppress(Exception):
                yield key, _shapes(modeling.weightless(self.cls, modeling.load_config(raw)))

    def keys(self, name: str, actual: tuple[int, ...] | None = None) -> str:
        """Return the config keys that set the sizes in which `actual` differs or, without it, that add this tensor."""
        if self.variants is None:
            self.variants = dict(self._variants())
        if actual is None:
            keys = [key for key, shapes in self.variants.items() if (name in shapes) != (name in self.expected)]
        else:
            wrong = _wrong_axes(actual, expected := self.expected[name])
            keys = [key for key, shapes in self.variants.items() if wrong & _wrong_axes(shapes.get(name, ()), expected)]
        return ", ".join(f"{key} = {self.checkpoint.settings[key]}" for key in keys)

    @property
    def layer_count(self) -> str:
        settings = self.checkpoint.settings
        key = next((key for key in LAYER_COUNTS if key in settings), LAYER_COUNTS[0])
        return f"{key} = {settings[key]}" if type(settings.get(key)) is int else key


def _wrong_axes(shape: tuple[int, ...], expected: tuple[int, ...]) -> set[int]:
    return {axis for axis, size in enumerate(expected) if len(shape) != len(expected) or shape[axis] != size}


def _report_mismatches(entries: Any, relevant: set[str], stored: Any, explain: _Explainer, findings: Findings) -> None:
    groups = defaultdict(list)
    for entry in sorted(entries):
        name = entry if isinstance(entry, str) else entry[0]  # transformers 4 gives the name alone
        if name in relevant:
            actual = stored.get(name, stored.get(name.partition(".")[2])) if isinstance(entry, str) else entry[1]
            groups[explain.keys(name, tuple(actual or ()))].append((name, list(actual or ())))
    for keys, ((name, actual), *others) in groups.items():
        findings.refuse(
            f"{name} has the shape {actual}, but config.json calls for {list(explain.expected[name])}"
            + (f" ({keys})" if keys else "")
            + (f"; {len(others)} more tensors differ alike" if others else "")
            + ". Fix the config, or restore the one that was saved with these weights.",
            "shapes",
        )


def _report_missing(
    missing: list[str], model: Any, checkpoint: Checkpoint, explain: _Explainer, findings: Findings
) -> None:
    if (head := modeling.name_of(model, model.get_output_embeddings())) in missing and checkpoint.embeddings:
        missing = [name for name in missing if name != head]
        findings.refuse(
            f"{head} is missing, and config.json doesn't tie it to the embeddings. Restore the head, or set "
            "tie_word_embeddings to true if the model was trained tied.",
            "shapes",
        )
    if not missing:
        return
    layer = missing[0][: match.end()] if (match := LAYER.search(missing[0])) else None
    whole_layer = layer and all(
        name in missing for name in explain.expected if name.startswith(layer) and "weight" in name
    )
    keys = explain.layer_count if whole_layer else explain.keys(missing[0])
    findings.refuse(
        f"Missing tensors: {list_some(missing)}. config.json calls for them{f' ({keys})' if keys else ''}. "
        "Download the weights again, or restore the config that was saved with them.",
        "shapes",
    )


def _report_surplus(surplus: list[str], checkpoint: Checkpoint, explain: _Explainer, findings: Findings) -> None:
    """Refuse tensors that transformers ignores, but that llama.cpp would either use or fail on."""
    surplus = [name for name in surplus if not OTHER_TOWERS.search(name)]
    patterns = {LAYER.sub(".#.", name, 1) for name in explain.expected}
    layers = {name[: match.end()] for name in explain.expected if (match := LAYER.search(name))}
    drafts = any(
        "nextn" in key or "mtp" in key for key, value in checkpoint.settings.items() if type(value) is int and value
    )
    beyond = [
        name
        for name in surplus
        if (match := LAYER.search(name)) and name[: match.end()] not in layers and LAYER.sub(".#.", name, 1) in patterns
    ]
    if beyond and not drafts:
        findings.refuse(
            f"{list_some(beyond, 1)} belong to layers that config.json doesn't have ({explain.layer_count}). "
            "Fix the config, or restore the one that was saved with these weights.",
            "shapes",
        )
    biases = [name for name in surplus if name.endswith(".bias") and name[:-4] + "weight" in explain.expected]
    if biases and (keys := explain.keys(biases[0])):
        findings.refuse(
            f"{list_some(biases, 1)} are ignored by transformers ({keys}), but llama.cpp would apply them. "
            "Fix the config, or remove the tensors.",
            "shapes",
        )
