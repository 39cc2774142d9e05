"""Writes the files that describe a release: release.json, the card, the chart, Ollama's files and the licences.

They are replaced under the rule in `conversion.replacing`, with release.json acting as the manifest. A card, Modelfile
or licence that differs from what portkit wrote doesn't stop a release: it is kept, with a warning.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from portkit.conversion.replacing import Folder, Store, cannot_replace_error
from portkit.events import Reporter
from portkit.inference.ollama import MODELFILE
from portkit.releases import card
from portkit.releases.chart import chart
from portkit.releases.ollama_files import ollama_files
from portkit.releases.plan import ReleasePlan, read_record
from portkit.releases.record import CARD, CHART, RECORD, Release
from portkit.system import signing
from portkit.system.workspace import move_into_place, workspace

EDITABLE = (CARD, MODELFILE)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def generate(plan: ReleasePlan, record: Release) -> tuple[Release, dict[str, bytes]]:
    """Generate the description files. Return the record with their hashes added, and their contents by name."""
    drafts = {CHART: chart(record), **ollama_files(record), CARD: card.readme(record)} if record.files else {}
    texts = plan.terms.files | {name: text.encode() for name, text in drafts.items() if text}
    edits = {*(plan.earlier.edits if plan.earlier else ()), *map(_sha256, edited_texts(plan).values())}
    generated = {name: _sha256(data) for name, data in texts.items()}
    record = record.model_copy(update={"generated": generated, "edits": sorted(edits)})
    return record, texts | {RECORD: record.text().encode()}


def edited_texts(plan: ReleasePlan) -> dict[str, bytes]:
    """Return the folder's card and Modelfile, if portkit wrote them and the user then edited them."""
    contents = {name: (plan.folder / name).read_bytes() for name in EDITABLE if (plan.folder / name).is_file()}
    return {name: data for name, data in contents.items() if signing.is_edited(data)}


@dataclass(frozen=True)
class TextRule:
    """Decides which description files of a folder or a repository may be replaced or removed."""

    store: Store
    earlier: Release | None  # the release.json that is already there
    overwrite: bool
    replace_card: bool
    edited: Collection[str] = ()  # for an upload: the names of the user-edited files to send
    own_edits: Collection[str] = ()  # the hashes of edited versions that portkit may have sent before

    def is_ours(self, name: str) -> bool:
        """Return whether portkit put the file there, and it is unchanged."""
        if name == RECORD:
            return self.earlier is not None
        own_edits = self.own_edits if name in self.edited else ()  # a generated text never replaces an edited one
        if self.store.sha256(name) in (*own_edits, self.earlier and self.earlier.generated.get(name, "")):
            return self.store.path(name).is_file()
        if name == CHART:  # a record of format 1 has no hashes
            return bool(self.earlier and self.store.sha256(name) == _sha256((chart(self.earlier) or "").encode()))
        return (
            name in EDITABLE and self.store.path(name).is_file() and signing.is_ours(self.store.path(name).read_bytes())
        )

    def may_replace(self, name: str) -> bool:
        is_allowed = (self.overwrite and self._flag(name) == "--overwrite") or (self.replace_card and name != RECORD)
        return name not in self.store.names or is_allowed or self.is_ours(name)

    def _flag(self, name: str) -> str:
        """Return the flag to suggest. For edited files to upload it is never --replace-card, which discards edits."""
        return "--replace-card" if name in EDITABLE and name not in self.edited else "--overwrite"

    def require_replaceable(self) -> None:
        for name in (RECORD, CHART):
            if not self.may_replace(name):
                raise cannot_replace_error(self.store, name)

    def changes(self, texts: Mapping[str, bytes], reporter: Reporter) -> tuple[dict[str, bytes], list[str]]:
        """Return the texts to write, and the names of portkit's outdated files to remove."""
        names, changed = self.store.names, {}
        for name, data in texts.items():
            if name in names and self.store.sha256(name) == _sha256(data):
                continue
            if self.may_replace(name):
                changed[name] = data
            else:
                label, flag = self.store.label(name), self._flag(name)
                reporter.warn(f"{label} is not as portkit wrote it, so it stays. {flag} replaces it.")
        older = {*(self.earlier.generated if self.earlier else ()), CHART, *EDITABLE} if RECORD in texts else set()
        return changed, sorted(name for name in older - texts.keys() if name in names and self.is_ours(name))


def local_rule(plan: ReleasePlan, replace_card: bool) -> TextRule:
    return TextRule(folder := Folder(plan.folder), read_record(folder), plan.options.overwrite, replace_card)


def describe(plan: ReleasePlan, record: Release, replace_card: bool, reporter: Reporter) -> Release:
    """Bring the folder's description files up to date, and return the record as it is stored."""
    record, texts = generate(plan, record)
    changed, outdated = local_rule(plan, replace_card).changes(texts, reporter)
    for name in EDITABLE:
        path = plan.folder / name
        if name not in changed and path.is_file() and not signing.is_signed(path.read_bytes()):
            reporter.warn(f"An upload leaves out {path}, because it lacks the last line that portkit signs it with.")
    with workspace(plan.folder) as scratch:
        for name, data in changed.items():
            (scratch / name).write_bytes(data)
        move_into_place(scratch, {name: name for name in changed})
    for name in outdated:
        (plan.folder / name).unlink()
    return record
