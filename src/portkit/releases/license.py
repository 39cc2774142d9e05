"""Reads the licence, languages and task that a release's model card inherits from its source."""

import re
from dataclasses import dataclass, field
from typing import Any

from portkit.checkpoint.card import front_matter
from portkit.checkpoint.privacy import LICENSE_FILE, is_web_url, public_card_fields
from portkit.conversion.target import Target
from portkit.errors import PortkitError, list_some
from portkit.events import Reporter
from portkit.releases.record import CARD
from portkit.system.text import read_text

INHERITED_FIELDS = ("license", "license_name", "license_link", "language", "pipeline_tag")
LOOKS_LIKE_LICENSE = re.compile(r"(?i)licen[cs]e|notice")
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


@dataclass(frozen=True)
class License:
    fields: dict[str, Any] = field(default_factory=dict)  # of the card's front matter
    files: dict[str, bytes] = field(default_factory=dict)


def licence_fields(name: str) -> dict[str, str]:
    """Return the front matter for a port's licence. The hub's `license` takes only its own ids."""
    if not (word := re.sub(r"[^a-z0-9.+]+", "-", name.lower()).strip("-")):
        return {}
    return {"license": word} if word in HUB_LICENCES else {"license": "other", "license_name": word}


def read_license(target: Target, reporter: Reporter) -> License:
    """Read the licence files and card fields from the checkpoint's folder, else its top folder, else its port."""
    terms = License()
    for source in filter(None, (target.source, target.source.whole)):
        for name in (each for each in source.names if each == CARD or LICENSE_FILE.fullmatch(each)):
            try:
                if name != CARD:
                    terms.files.setdefault(name, source.path(name).read_bytes())
                elif "license" not in terms.fields:
                    card_fields = public_card_fields(front_matter(read_text(source.path(name), name))[0], source)
                    terms.fields.update({key: card_fields[key] for key in INHERITED_FIELDS if key in card_fields})
            except (PortkitError, OSError) as error:
                reporter.warn(f"The source's {name} is left out of the release. {error}")
    if skipped := [name for name in target.source.names if LOOKS_LIKE_LICENSE.match(name) and name not in terms.files]:
        reporter.warn(
            f"The release leaves out {list_some(skipped)}, since only a licence's usual names are taken. "
            "If one of them is the licence, copy it to LICENSE in the source or in the repository."
        )
    link = terms.fields.pop("license_link", "").removeprefix("./")
    if is_web_url(link) or link in terms.files:
        terms.fields["license_link"] = link
    if "," in terms.fields.get("license", ""):
        terms.fields["license"] = terms.fields["license"].split(",")
    if "license" not in terms.fields and (port_source := target.ports_own_source):
        terms.fields.update(licence_fields(port_source.license))
    if "license" not in terms.fields:
        reporter.warn(f"{target.source.label} names no licence in its card, so the release's card names none.")
    return terms
