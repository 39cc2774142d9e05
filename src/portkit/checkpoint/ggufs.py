"""Opens GGUFs that someone else made, on the disk or on the hub, and presents one as a Checkpoint."""

import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from portkit.checkpoint.hub import client as hub
from portkit.checkpoint.model import Checkpoint
from portkit.checkpoint.source import Source, hub_hosts, open_source
from portkit.checkpoint.tokenizer.vocabulary import FLAGS, Vocabulary
from portkit.checkpoint.weights import LEFTOVERS, WEIGHT_SUFFIXES
from portkit.errors import InputError, list_some
from portkit.gguf_file.header import Header, parse_header, shards
from portkit.gguf_file.model import GgufModel
from portkit.system.files import long_path

TEMPLATE = "tokenizer.chat_template"
ADDED_KINDS, CONTROL = (2, 3, 4), 3  # token types
FIRST_READ, LARGEST_READ = 2**16, 2**22  # bytes of a remote header
# A projector, a draft model, or an imatrix. A model may have that word in its name too, but then also its type.
COMPANION_FILE = re.compile(
    r"mmproj|^(mtp|dflash|eagle3|dspark)-|^(?!.*[-._]i?q\d).*imatrix(?!.*[-._]b?f(16|32))", re.IGNORECASE
)


def open_gguf(name: str | os.PathLike[str], revision: str | None = None) -> Source | None:
    """Return the shards of the GGUF that a name stands for, or None if it stands for something else.

    A name is a path, `owner/repo:TAG` as llama.cpp takes it, `owner/repo/FILE.gguf`, or a file's address on the hub.
    """
    text, path = os.fspath(name), long_path(Path(name).expanduser())
    if path.is_file():
        with path.open("rb") as file:
            is_gguf = path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
        return Source(tuple(each.name for each in shards(path)), path.parent) if is_gguf else None
    in_repo = r"(?:/(?:blob|resolve)/([^/]+))?/([^?#]+\.gguf)(?:[?#].*)?"
    match = re.fullmatch(rf"(?:(?:{hub_hosts()})/)?(\w[\w.-]*/\w[\w.-]*)(?::([^/]+)|{in_repo})", text, re.ASCII)
    if match and not path.exists() and (match[2] or not path.parent.exists()):
        repo = open_source(f"hf.co/{match[1]}", revision or (match[3] and unquote(match[3])))
        return _choose(repo, unquote(match[2] or match[4]))
    if text.lower().endswith(".gguf") and not path.exists():
        raise InputError(f"There is no file {text}. Check the path.")
    return None


def require_gguf(name: str | os.PathLike[str]) -> Source:
    if source := open_gguf(name):
        return source
    if Path(name).is_file():
        return Source((Path(name).name,), Path(name).absolute().parent)  # reading it will say that it is no GGUF
    raise InputError(f"There is no file {name}. Give a GGUF's path, or one on the hub as owner/repo:Q4_K_M.")


def ggufs_in(source: Source) -> list[Source]:
    """Return each model of a folder or a repository that holds GGUFs and no checkpoint."""
    if any(name.endswith(WEIGHT_SUFFIXES) and not LEFTOVERS.fullmatch(name) for name in source.names):
        return []
    return _models(source)


def _models(source: Source) -> list[Source]:
    names = (
        Path(name) for name in source.names if name.endswith(".gguf") and not COMPANION_FILE.search(Path(name).name)
    )
    groups = dict.fromkeys(tuple(each.as_posix() for each in shards(name)) for name in names)
    return [replace(source, names=group, whole=source) for group in groups]


def has_tag(name: str, tag: str) -> bool:
    """Return whether `owner/repo:TAG` matches a file's name, which has to hold the tag as a word."""
    return bool(re.search(rf"(^|[-./]){re.escape(tag)}[.-]", name, re.IGNORECASE))


def _choose(repo: Source, tag: str) -> Source:
    if tag in repo.names and tag.endswith(".gguf"):
        return replace(repo, names=tuple(each.as_posix() for each in shards(Path(tag))), whole=repo)
    models = _models(repo)
    chosen = [each for each in models if has_tag(each.names[0], tag)]
    if len(chosen) != 1:
        what, names = "several GGUFs" if chosen else "no GGUF", [each.names[0] for each in chosen or models]
        cure = f"Give one as {repo.repo}/FILE: {list_some(names, 12)}." if names else "Check the repository's name."
        raise InputError(f"{repo.repo} has {what} named {tag}. {cure}")
    return chosen[0]


def projectors_beside(source: Source) -> list[str]:
    """Return the projectors in a model's repository, or in the folder that it was listed in."""
    return [name for name in (source.whole.names if source.whole else ()) if re.search(r"mmproj.*\.gguf$", name)]


def label_of(source: Source) -> str:
    return str(source.folder / source.names[0]) if source.folder else f"{source.label}/{source.names[0]}"


def first_shard(source: Source, headers_in: Path | None = None) -> Path:
    """Return the path of the first shard, after downloading them all, or into `headers_in` only their headers."""
    first, *_ = [
        _copy_header(source, n, headers_in) if source.repo and headers_in else source.path(n) for n in source.names
    ]
    return first


def _copy_header(source: Source, name: str, folder: Path) -> Path:
    """Write a sparse file with a remote GGUF's header and size."""
    remote, data, position = hub.HubFile.at(*source.on_hub(name)), bytearray(), 0
    size = remote.stated()[0]

    def read(count: int) -> bytes:
        nonlocal position
        if len(data) < position + count <= size:
            ahead = min(max(FIRST_READ, len(data)), LARGEST_READ)
            data.extend(remote.read(len(data), min(size, max(position + count, len(data) + ahead)) - len(data)))
        return bytes(data[position : (position := position + count)])

    header = parse_header(read, name)
    with (path := folder / Path(name).name).open("wb") as file:
        file.write(data[: header.length])
        file.truncate(size)
    return path


def vocabulary_of(header: Header) -> Vocabulary:
    """Return what a header says of its special tokens and its chat templates."""
    pieces, kinds = (header.get(f"tokenizer.ggml.{key}", list) or [] for key in ("tokens", "token_type"))
    added = (
        FLAGS | {"id": i, "content": text, "special": kind == CONTROL}
        for i, (text, kind) in enumerate(zip(pieces, kinds, strict=False))
        if kind in ADDED_KINDS and isinstance(text, str)
    )
    ids = {name: header.get(f"tokenizer.ggml.{name}_token_id", int) for name in ("bos", "eos", "eot", "eom")}
    known = {name: i for name, i in ids.items() if i is not None and 0 <= i < len(pieces)}
    keys = {"default": TEMPLATE, "tool_use": f"{TEMPLATE}.tool_use"}
    return Vocabulary(
        "other",
        None,
        {},
        tuple(added),
        len(pieces),
        tuple(dict.fromkeys(i for name, i in known.items() if name != "bos")),
        {name: text for name, key in keys.items() if (text := header.get(key, str))},
        {f"{name}_token": str(pieces[i]) for name, i in known.items() if name in ("bos", "eos")},
    )


def as_checkpoint(source: Source, model: GgufModel) -> Checkpoint:
    settings = {"num_hidden_layers": model.header.layers}
    return Checkpoint(source, settings, vocabulary=vocabulary_of(model.header), gguf=model)
