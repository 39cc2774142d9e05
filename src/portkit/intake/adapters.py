"""Reads an adapter together with as much of its base as converting it takes."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import check_adapter
from portkit.checkpoint.card import card_text, front_matter
from portkit.checkpoint.model import TEXT_CONFIGS
from portkit.checkpoint.quantization import quantization_config
from portkit.checkpoint.read import read_adapter, read_settings, with_weights
from portkit.checkpoint.source import Source, open_source
from portkit.checkpoint.static import NOT_CONVERTIBLE, check_limits
from portkit.checkpoint.weights import LEFTOVERS, WEIGHT_SUFFIXES
from portkit.errors import InputError
from portkit.findings import Findings
from portkit.intake.options import Options, PathLike


@dataclass(frozen=True)
class Base:
    """As the user named it. What is left out comes from the adapter's config."""

    source: PathLike | None = None
    revision: str | None = None


def read_with_base(source: Source, base: Base, options: Options, findings: Findings) -> Checkpoint:
    adapter = read_adapter(source, findings)
    check_adapter(adapter, findings)
    findings.raise_problems()
    if options.model_name:  # upstream's adapter script has no flag for it, but reads the card
        fields, body = front_matter(adapter.texts.get("README.md", ""))
        card = card_text(fields | {"name": options.model_name}, body)
        adapter = replace(adapter, texts=adapter.texts | {"README.md": card})
    return _read_base(_base_source(adapter, base), adapter, findings)


def _base_source(adapter: Adapter, base: Base) -> Source:
    if (given := base.source) is not None:
        return open_source(Path(given).parent if Path(given).name == "config.json" else given, base.revision)
    if not (named := adapter.config.get("base_model_name_or_path")):
        raise InputError("adapter_config.json names no base model. Give it with --base.")
    try:
        return open_source(str(named), base.revision or adapter.config.get("revision"))
    except InputError as error:
        raise InputError(
            f"The base that the adapter names can't be opened. {error} Give the base with --base."
        ) from error


def _read_base(source: Source, adapter: Adapter, findings: Findings) -> Checkpoint:
    """The base's config, and the headers of its weights if they happen to be here."""
    only_config = replace(source, names=tuple(name for name in source.names if name == "config.json"))
    base = read_settings(only_config, findings)
    if base.unrecognised:
        findings.refuse(f"The base {base.unrecognised}")
    check_limits(base, findings)
    findings.raise_problems()
    config = json.loads(base.texts["config.json"])
    # A base in a scheme that can't be converted will have been replaced by its float original.
    method = quantization_config(base).get("quant_method")
    adapter = replace(adapter, base_is_quantized=method not in (None, *NOT_CONVERTIBLE))
    for level in (config, *(config[key] for key in TEXT_CONFIGS if isinstance(config.get(key), dict))):
        level.pop("quantization_config", None)  # how the base was stored is nothing to the adapter
    base = replace(base, source=source, config=config, texts={"config.json": json.dumps(config)}, vocabulary=None)
    if source.folder and any(name.endswith(WEIGHT_SUFFIXES) and not LEFTOVERS.fullmatch(name) for name in source.names):
        # The config is enough, so broken weights are no reason to refuse. But a part of them would mislead.
        weighed = with_weights(base, about_weights := Findings())
        for problem in about_weights.problems:
            findings.warn(f"The base's weights are left out, so only its config is checked. {problem}")
        base = base if about_weights.problems else replace(base, tensors=weighed.tensors)
    return replace(base, adapter=adapter)
