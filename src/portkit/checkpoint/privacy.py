"""The allow-lists for what may go from a source into a GGUF, a manifest, a card or an upload.

Trainers write local paths into model cards and configs, and private files lie beside weights. So nothing is carried
over unless a rule here, or in `model_files`, accepts it.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from portkit.checkpoint.hub.client import REPO_ID
from portkit.checkpoint.source import Source

LICENSE_FILE = re.compile(
    r"(?i)((model[-_])?licen[cs]e([-_.](model|weights|code|mit|apache(-2\.0)?))?|copying|notices?|use_policy)"
    r"(\.txt|\.md|\.rst|\.pdf)?"
)
# The fields of a card's front matter that llama.cpp's converter or a release's card takes over.
ID_FIELD = re.compile(r"base_model(s|_sources)?|dataset(s|_sources)?")
URL_FIELD = re.compile(r"(model_)?(repo_)?url")
TEXT_FIELD = re.compile(
    r"(model_)?(name|author|version|organization|description|finetune|basename|size_label|doi|uuid)"
    r"|model_(creator|type)|license(_name)?|languages?|pipeline_tag"
)
TAG_WITH_ID = re.compile(r"(?:base_model|dataset):(?:(?:adapter|finetune|quantized|merge):)?(.*)", re.DOTALL)
# `a/b` is both a hub id and a relative path. With one of these names, it is treated as a path.
USUAL_FOLDER = re.compile(
    r"(?i)(base_?|hf_|local_|saved_|pretrained_)?models?|data(sets?)?|out(puts?)?|checkpoints?|ckpts?|runs?|results?"
    r"|saves?|weights|pretrained|experiments?|logs?|cache|tmp|temp|work(space|_?dirs?)?|artifacts|merged|adapters?"
)
USUAL_FILE = re.compile(r"(?i)checkpoint-\d+|.*\.(jsonl?|[ct]sv|txt|raw|parquet|arrow|gz|zip|safetensors|bin|pth?|py)")
PATH_START = re.compile(
    r"""(?:^|(?<=[\s'"`(\[=,])|(?<=\w:)(?!//))(?:~\w*/|\.\.?[/\\]|/[^\s/'"][^/\n]*/|file:/"""
    r"""|[A-Za-z]:[/\\]\w|\\\\\w+\\\w)"""
)
HIDDEN = "[local path]"


def is_web_url(text: str) -> bool:
    """Return whether the text is an http(s) address with no password or token before its host."""
    with suppress(ValueError):
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and "@" not in url.netloc
    return False


def _exists(path: str, source: Source) -> bool:
    """Return whether a relative path exists in the working folder, or in one that holds the source."""
    # A .gitattributes marks a hub download. Its card was written elsewhere, so it can't refer to a local folder.
    if not source.folder or (source.folder / ".gitattributes").exists():
        return False
    return any(os.path.exists(folder / path) for folder in (Path.cwd(), *source.folder.parents))  # noqa: PTH110


def is_hub_id(text: str, source: Source) -> bool:
    """Return whether a value in the source's card or config is a hub id, and not a path that looks like one."""
    owner, _, name = text.rpartition("/")
    looks_local = USUAL_FOLDER.fullmatch(owner or name) or USUAL_FILE.fullmatch(name)
    return bool(REPO_ID.fullmatch(text)) and not looks_local and not _exists(text, source)


def has_path(text: str, source: Source) -> bool:
    """Return whether a name or a sentence holds a local path. "and/or" and "English/French" are not paths."""
    words = [word.strip("'\"`()[],.;:") for word in text.split() if re.search(r"[/\\]", word)]
    words = [word for word in words if not is_web_url(word) and not re.match(r"(doi:)?10\.\d+/", word)]
    if PATH_START.search(text) or (words and _exists(text, source)):
        return True
    if len(text.split()) == 1:
        return bool(words) and not is_hub_id(text, source)
    parts = [re.split(r"[/\\]", word) for word in words]
    is_usual = any(USUAL_FOLDER.fullmatch(each[0]) or USUAL_FILE.fullmatch(each[-1]) for each in parts)
    return is_usual or any(_exists(word, source) for word in words)


def public_card_fields(fields: dict[str, Any], source: Source) -> dict[str, Any]:
    """Return the front matter's fields that may be published, without any value that is a local path."""

    def is_id(text: str) -> bool:
        return is_web_url(text) or is_hub_id(text, source)

    def is_text(text: str) -> bool:
        return not has_path(text, source)

    def is_tag(text: str) -> bool:
        return is_id(match[1]) if (match := TAG_WITH_ID.fullmatch(text)) else is_text(text)

    def is_license_link(text: str) -> bool:
        return is_web_url(text) or bool(LICENSE_FILE.fullmatch(text.removeprefix("./")))

    rules: dict[re.Pattern[str], Callable[[str], bool]] = {
        ID_FIELD: is_id,
        URL_FIELD: is_web_url,
        TEXT_FIELD: is_text,
        re.compile("tags"): is_tag,
        re.compile("license_link"): is_license_link,
    }
    public = {}
    for key, value in fields.items():
        is_allowed = next((rule for pattern, rule in rules.items() if pattern.fullmatch(key)), lambda _: False)
        if kept := list(filter(is_allowed, value)) if isinstance(value, list) else is_allowed(value) and value:
            public[key] = kept
    return public


def is_public_name(text: str, source: Source) -> bool:
    """Return whether a config's `_name_or_path`, which the converter turns into the model's name, is not a path."""
    is_words = " " in text and not re.search(r"[/\\]", text)
    return not _exists(text, source) if is_words else is_hub_id(text, source)


def public_arguments(words: Iterable[str]) -> list[str]:
    """Return the arguments after `--`, keeping flags, counts and sizes. Other values are paths, and are hidden."""

    def public(word: str) -> str:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        return flag + equals + (value if re.fullmatch(r"(-\w|\d+[KMG]?)?", value) else HIDDEN)

    return list(map(public, words))


def public_message(text: str, sources: Iterable[Source]) -> str:
    """Return a check's reason without local paths. A path may hold spaces, so the text ends where one begins."""
    for folder in sorted((str(source.folder) for source in sources if source.folder), key=len, reverse=True):
        text = text.replace(folder + os.sep, "").replace(folder, "the source")
    return text[: match.start()] + HIDDEN if (match := PATH_START.search(text)) else text
