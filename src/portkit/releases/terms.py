"""What a quantization takes over from its source: the licence above all."""

import re
from dataclasses import dataclass, field
from typing import Any

from portkit.checkpoint.card import front_matter
from portkit.errors import PortkitError
from portkit.events import Reporter
from portkit.intake.targets import Target
from portkit.releases.record import CARD
from portkit.system.text import read_text

CARRIED = ("license", "license_name", "license_link", "language", "pipeline_tag")
LICENCE_FILE = re.compile(r"(?i)(licen[cs]e|notice|use_policy)[\w-]*(\.txt|\.md)?")
HUB_LICENCES = re.compile(
    r"mit|isc|zlib|unlicense|other|unknown|gemma|llama[\d.]+|[\w-]*rail[\w.+-]*|(apache|mpl|epl|afl|cc0|[al]?gpl)-[\d.]+"
    r"|bsd(-\d-clause)?|cc-by(-n[cd]|-sa)*-[\d.]+"
)


@dataclass(frozen=True)
class Terms:
    fields: dict[str, Any] = field(default_factory=dict)  # of the card's front matter
    files: dict[str, bytes] = field(default_factory=dict)


def licence_fields(name: str) -> dict[str, str]:
    """The hub's `license` takes only its own ids, and `license_name` only such a word."""
    if not (word := re.sub(r"[^a-z0-9.+]+", "-", name.lower()).strip("-")):
        return {}
    return {"license": word} if HUB_LICENCES.fullmatch(word) else {"license": "other", "license_name": word}


def read_terms(target: Target, reporter: Reporter) -> Terms:
    """From the checkpoint's folder, else from the one that it lies in, else from the port."""
    own, terms = target.port.settings.source if target.port else None, Terms()
    for source in filter(None, (target.source, target.source.whole)):
        for name in (each for each in source.names if each == CARD or LICENCE_FILE.fullmatch(each)):
            try:
                if name != CARD:
                    terms.files.setdefault(name, source.path(name).read_bytes())
                elif "license" not in terms.fields:
                    stated = front_matter(read_text(source.path(name), name))[0]
                    terms.fields.update({key: stated[key] for key in CARRIED if key in stated})
            except (PortkitError, OSError) as error:
                reporter.warn(f"The source's {name} is left out of the release. {error}")
    if "," in terms.fields.get("license", ""):
        terms.fields["license"] = terms.fields["license"].split(",")
    if "license" not in terms.fields and own:
        terms.fields.update(licence_fields(own.license))
    if "license" not in terms.fields:
        reporter.warn(f"{target.source.label} names no licence in its card, so the release's card names none.")
    return terms
