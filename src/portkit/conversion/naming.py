"""Decides what the output's metadata says about the model: its name, its licence and its base model."""

import re
from dataclasses import replace
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.card import card_text, front_matter
from portkit.checkpoint.privacy import has_path
from portkit.checkpoint.source import Source
from portkit.conversion.context import ConversionContext
from portkit.errors import InputError
from portkit.upstream import quirks

LICENSE_FIELDS = ("license", "license_name", "license_link")
# Ids from the hub's fixed list (huggingface.co/docs/hub/repositories-licenses). Any other name is stated as `other`.
HUB_LICENCES = """
    afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0 bigscience-openrail-m bsd
    bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc0-1.0 cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0
    cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0
    cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0
    creativeml-openrail-m ecl-2.0 epl-1.0 epl-2.0 eupl-1.1 gemma gfdl gpl gpl-2.0 gpl-3.0 isc lgpl lgpl-2.1 lgpl-3.0
    llama2 llama3 llama3.1 llama3.2 llama3.3 llama4 mit mpl-2.0 ms-pl ncsa odbl odc-by openrail openrail++ osl-3.0
    other pddl postgresql unknown unlicense wtfpl zlib
""".split()  # noqa: SIM905


def harmless_name(name: str, checkpoint: Checkpoint) -> str:
    strips_spaces = checkpoint.vocabulary is not None and any(token["rstrip"] for token in checkpoint.vocabulary.added)
    return quirks.harmless_name(name, checkpoint.model_type, strips_spaces)


def model_name(context: ConversionContext, checkpoint: Checkpoint) -> str | None:
    """Return the name for the metadata, or None to have the converter take it from the source's files."""
    title = context.target.title
    return context.options.model_name or (harmless_name(title, checkpoint) if title else None)


def licence_fields(name: str) -> dict[str, str]:
    """Return the front matter for a licence's name. The hub's `license` takes only its own ids."""
    if not (word := re.sub(r"[^a-z0-9.+]+", "-", name.lower()).strip("-")):
        return {}
    return {"license": word} if word in HUB_LICENCES else {"license": "other", "license_name": word}


def with_licence(fields: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Return a card's fields with the licence that `other` states, if it states one."""
    if "license" not in other:
        return fields
    kept = {key: value for key, value in fields.items() if key not in LICENSE_FIELDS}
    return kept | {key: other[key] for key in LICENSE_FIELDS if key in other}


def with_card_fields(context: ConversionContext, checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with a card that has --license, and a merged adapter's licence and base model."""
    adapter, licence, source = context.adapter_to_merge, context.options.license, checkpoint.source
    if not adapter and not licence:
        return checkpoint
    fields, body = front_matter(checkpoint.texts.get("README.md", ""))
    if adapter:
        fields = with_licence(fields, front_matter(adapter.texts.get("README.md", ""))[0])
        fields |= {"base_model": [source.repo]} if source.repo else {}
    fields = with_licence(fields, chosen_licence(licence, source))
    return replace(checkpoint, texts=checkpoint.texts | {"README.md": card_text(fields, body)})


def chosen_licence(name: str | None, source: Source) -> dict[str, str]:
    """Return the front matter for --license."""
    if name and (has_path(name, source) or not licence_fields(name)):
        raise InputError(f"--license takes a licence's id or name, such as apache-2.0, and not {name}.")
    return licence_fields(name or "")
