"""Reads everything but the weights, and makes clean copies of the text files."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from portkit.checkpoint.card import clean_card
from portkit.checkpoint.settings import retyped, retyped_adapter
from portkit.checkpoint.source import Source
from portkit.checkpoint.weights import LEFTOVERS, WEIGHT_SUFFIXES
from portkit.checks import Findings
from portkit.errors import InputError
from portkit.system.text import MAX_SETTINGS_BYTES, MAX_TABLE_BYTES, check_download, parse_json, parse_object, read_text
from portkit.upstream import quirks

TOKEN_TABLES = ("vocab.json", "added_tokens.json")
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.json", "chat_template.jinja",
    "tokenizer.model", "merges.txt", "vocab.txt", *TOKEN_TABLES,
)  # fmt: skip
SETTINGS_FILES = (
    "config.json", "generation_config.json", "hf_quant_config.json", "preprocessor_config.json",
    "processor_config.json", "params.json", "adapter_config.json",
)  # fmt: skip
READ = re.compile(
    r"(\w+_)?config(\b.*|_sentence_transformers)\.json|(modules|params|tekken|tokenizer\b.*)\.jsonl?"
    r"|.*vocab.*\.(txt|json)|.*\.(model|tiktoken|jinja)"
)
GENERATION = "generation_config.json"
SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".yaml", "README.md", "tokenizer.jsonl")


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or name.startswith("additional_chat_templates/")


def is_small(name: str) -> bool:
    return name.endswith(SMALL_SUFFIXES) and not name.endswith(".index.json") and not LEFTOVERS.fullmatch(name)


def files_the_converter_reads(source: Source, names: list[str]) -> list[str]:
    """Return the small files that a conversion reads. A repository may also hold a dataset or other models."""
    modules: set[str] = set()
    with suppress(InputError, KeyError, TypeError, AttributeError):  # `read_sentence` reports a damaged file
        if "modules.json" in names:
            modules = {each["path"].strip("./") for each in parse_json(read_text(source.path("modules.json")), "")}

    def is_read(name: str) -> bool:
        folder, _, file = name.rpartition("/")
        known = file in TOKENIZER_FILES or READ.fullmatch(file) or file in quirks.FILES_READ or name == "README.md"
        return bool(known and (not folder or folder in modules or quirks.FOLDERS_READ.fullmatch(folder)))

    return list(filter(is_read, names))


def is_extra(name: str) -> bool:
    """Return whether a file is an extra that a few converters read, such as a codec's weights. Code never is."""
    is_main_weights = "/" not in name and name.endswith((*WEIGHT_SUFFIXES, ".index.json"))
    is_main_weights = is_main_weights and name.startswith(("model", "pytorch_model", "consolidated"))
    return not (is_main_weights or is_small(name) or name.endswith((".py", ".pyc", ".so")) or LEFTOVERS.fullmatch(name))


def read_small_files(
    source: Source, names: list[str], findings: Findings
) -> tuple[dict[str, Path], dict[str, str], dict[str, Any]]:
    """Return each file's path, the cleaned text of the text files, and the parsed content of the JSON files."""
    if source.caveat:
        findings.warn(source.caveat)
    files = {name: source.path(name) for name in names}
    texts: dict[str, str] = {}
    documents: dict[str, Any] = {}
    for name, path in list(files.items()):
        needed = name in SETTINGS_FILES or is_tokenizer_file(name)
        try:
            if name == "README.md":
                texts[name] = clean_card(read_text(path, name), source)
            elif name.endswith(".json"):
                texts[name], documents[name] = _clean_json(path, name, needed)
            elif name.endswith(".jinja") or name in ("merges.txt", "vocab.txt"):
                texts[name] = read_text(path, name, MAX_TABLE_BYTES)
            elif check_download(path, name) == 0 and needed:
                raise InputError(f"{name} is empty. Download it again.")
        except InputError as error:
            if needed:
                findings.refuse(str(error))
            elif name == "README.md":
                findings.warn(f"{error} The model card is left out of the metadata.")
            if name == "README.md" or not path.is_file():
                del files[name]
    return files, texts, documents


def _clean_json(path: Path, name: str, needed: bool) -> tuple[str, Any]:
    large = name in ("tokenizer.json", "tekken.json", *TOKEN_TABLES)
    text = read_text(path, name, MAX_TABLE_BYTES if large else MAX_SETTINGS_BYTES)
    if not needed:
        return text, None if large else parse_json(text, name)
    document = retyped(parse_object(text, name), name, "vocab" if name in TOKEN_TABLES else "")
    document = retyped_adapter(document) if name == "adapter_config.json" else document
    return json.dumps(document), document
