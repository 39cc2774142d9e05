"""Reads the licence, languages and task that a release's model card inherits from its source."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from portkit.checkpoint.card import front_matter
from portkit.checkpoint.privacy import LICENSE_FILE, is_web_url, public_card_fields
from portkit.checkpoint.source import Source
from portkit.conversion.naming import chosen_licence, licence_fields, with_licence
from portkit.conversion.target import Target
from portkit.errors import PortkitError, list_some
from portkit.events import Reporter
from portkit.releases.record import CARD
from portkit.system.text import read_text

INHERITED_FIELDS = ("license", "license_name", "license_link", "language", "pipeline_tag")
LOOKS_LIKE_LICENSE = re.compile(r"(?i)licen[cs]e|notice")


@dataclass(frozen=True)
class License:
    fields: dict[str, Any] = field(default_factory=dict)  # of the card's front matter
    files: dict[str, bytes] = field(default_factory=dict)
    of_source: str | None = None  # the source's licence, if the release has another


def read_license(target: Target, chosen: str | None, reporter: Reporter) -> License:
    """Return the licence that --license names, else a merged adapter's, else the source's, else its port's.

    A base model's licence files stay with a fine-tune, as most licences ask.
    """
    terms = _read(target.source, reporter)
    if "license" not in terms.fields and (port_source := target.ports_own_source):
        terms.fields.update(licence_fields(port_source.license))
    fields, files = terms.fields, terms.files
    if target.merged:
        tuned = _read(target.merged, reporter)
        fields = with_licence(fields, tuned.fields) | {
            key: tuned.fields[key] for key in ("language",) if key in tuned.fields
        }
        files = files | {
            name if files.get(name, data) == data else f"{name}-ADAPTER": data for name, data in tuned.files.items()
        }
    fields = with_licence(fields, chosen_licence(chosen, target.source))
    if "license" not in fields:
        reporter.warn(f"{target.label} names no licence in its card, so the release's names none. --license gives one.")
    return License(fields, files, name if (name := licence_name(terms.fields)) != licence_name(fields) else None)


def licence_name(fields: Mapping[str, Any]) -> str | None:
    name = fields.get("license_name") or fields.get("license")
    return ", ".join(name) if isinstance(name, list) else name


def _read(checkpoint: Source, reporter: Reporter) -> License:
    """Read the licence files and card fields from a checkpoint's folder, or else from its top folder."""
    terms = License()
    for source in filter(None, (checkpoint, checkpoint.whole)):
        for name in (each for each in source.names if each == CARD or LICENSE_FILE.fullmatch(each)):
            try:
                if name != CARD:
                    terms.files.setdefault(name, source.path(name).read_bytes())
                elif "license" not in terms.fields:
                    card_fields = public_card_fields(front_matter(read_text(source.path(name), name))[0], source)
                    terms.fields.update({key: card_fields[key] for key in INHERITED_FIELDS if key in card_fields})
            except (PortkitError, OSError) as error:
                reporter.warn(f"The source's {name} is left out of the release. {error}")
    if skipped := [name for name in checkpoint.names if LOOKS_LIKE_LICENSE.match(name) and name not in terms.files]:
        reporter.warn(
            f"The release leaves out {list_some(skipped)}, since only a licence's usual names are taken. "
            "If one of them is the licence, copy it to LICENSE in the source or in the repository."
        )
    link = terms.fields.pop("license_link", "").removeprefix("./")
    if is_web_url(link) or link in terms.files:
        terms.fields["license_link"] = link
    if "," in terms.fields.get("license", ""):
        terms.fields["license"] = terms.fields["license"].split(",")
    return terms
