"""Finds the model that a GGUF was made from, in what the file and its surroundings say."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from portkit.checkpoint.card import front_matter
from portkit.checkpoint.source import Source, hub_hosts
from portkit.conversion.manifest import SUFFIX, Manifest
from portkit.errors import InputError
from portkit.gguf_file.header import Header, whole_name
from portkit.system.text import read_text

SOURCE_KEYS = ("general.source.repo_url", "general.source.url", "general.source.huggingface.repository")
BASE_KEY = "general.base_model.0.repo_url"


@dataclass(frozen=True)
class StatedSource:
    repo: str
    stated_in: str
    revision: str | None = None
    subfolder: str | None = None
    may_be_its_parent: bool = False  # the converter copies the source's own `base_model` into the file

    def __str__(self) -> str:
        caveat = ", which may name the model that the source was tuned from" * self.may_be_its_parent
        return f"{self.repo}{f' at {self.revision}' * bool(self.revision)}, from {self.stated_in}{caveat}"


def stated_source(file: Source, header: Header) -> StatedSource | None:
    """Return the most reliable statement. It is always a hub id, so a stranger's file can't point at a local folder."""
    for each in _statements(file, header):
        if match := re.fullmatch(rf"(?:(?:{hub_hosts()})/)?(\w[\w.-]*/\w[\w.-]*)/?", each.repo, re.ASCII):
            return replace(each, repo=match[1])
    return None


def _statements(file: Source, header: Header) -> Iterator[StatedSource]:
    names, manifest_name = file.whole.names if file.whole else (), whole_name(file.names[0]) + SUFFIX
    with suppress(InputError):
        if file.folder or manifest_name in names:
            manifest = Manifest.read(file.path(manifest_name))
            if (origin := manifest.adapter or manifest.source).repo and not any(
                n.endswith(".gguf") for n in origin.files
            ):
                yield StatedSource(origin.repo, "its manifest", origin.revision, origin.subfolder)
            elif manifest.adapter:  # so any base model that it names is not its source
                return
    yield from (StatedSource(text, key) for key in SOURCE_KEYS if (text := header.get(key, str)))
    with suppress(InputError):
        fields = front_matter(read_text(file.path("README.md"), "README.md"))[0] if "README.md" in names else {}
        if len(bases := fields.get("base_model", [])) == 1:
            is_parent = fields.get("base_model_relation", "quantized") != "quantized"
            yield StatedSource(bases[0], "its repository's card", may_be_its_parent=is_parent)
    if (text := header.get(BASE_KEY, str)) and header.metadata.get("general.base_model.count", 1) == 1:
        yield StatedSource(text, BASE_KEY, may_be_its_parent=True)
