"""Where a checkpoint's files come from: a folder, or one commit of a hub repository."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from portkit.checkpoint.hub import client as hub
from portkit.checkpoint.hub.listing import listing
from portkit.errors import InputError, list_some
from portkit.system.files import long_path

# Other runs, other formats and bookkeeping: never part of the checkpoint itself.
OTHER_FOLDERS = re.compile(r"\..*|checkpoint-\d+|global_step\d+|runs|wandb|onnx|openvino|coreml|original|__pycache__")
DEPTH = 2


@dataclass(frozen=True)
class Source:
    names: tuple[str, ...]
    folder: Path | None = None
    repo: str | None = None
    revision: str | None = None
    subfolder: str | None = None  # of the repository. The names are relative to it.
    caveat: str = field(default="", compare=False)  # for the user, if the hub didn't confirm the commit
    whole: "Source | None" = field(default=None, compare=False)  # the top files of what it is a subfolder of

    @property
    def label(self) -> str:
        return str(self.folder or "/".join(filter(None, (self.repo, self.subfolder))))

    def is_same(self, other: "Source") -> bool:
        return self.folder.samefile(other.folder) if self.folder and other.folder else self == other

    def path(self, name: str) -> Path:
        """The file on this machine, downloaded if need be."""
        return self.folder / name if self.folder else hub.download(*self.on_hub(name))

    def on_hub(self, name: str) -> tuple[str, str, str]:
        """The repository, the commit, and the file's whole name."""
        assert self.repo and self.revision
        return self.repo, self.revision, _joined(self.subfolder, name)

    def is_here(self, name: str) -> bool:
        return bool(self.folder or hub.cached(*self.on_hub(name)))


def _belongs(name: str) -> bool:
    *folders, file = name.split("/")
    return len(folders) <= DEPTH and not file.startswith(".") and not any(map(OTHER_FOLDERS.fullmatch, folders))


def _list(folder: Path, prefix: str = "") -> list[str]:
    names = []
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            names.append(prefix + entry.name)
        elif _belongs(f"{prefix}{entry.name}/file") and os.access(entry, os.R_OK | os.X_OK):
            is_release = (entry / "release.json").exists() and any(entry.glob("*.gguf.manifest.json"))
            names += [] if is_release else _list(entry, f"{prefix}{entry.name}/")
    return names


def _address(text: str) -> tuple[str, str | None, str]:
    """The hub id, the revision and the folder that a pasted address names."""
    from huggingface_hub import constants

    hosts = rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co|{re.escape(constants.ENDPOINT)}"
    page = r"/(tree|blob|resolve|commit)/(refs/\w+/[^/?#]+|[^/?#]+)/?([^?#]*)"
    if not (match := re.fullmatch(rf"(?:{hosts})/([^/?#]+(?:/[^/?#]+)??)(?:{page})?/?(?:[?#].*)?", text.strip())):
        return text, None, ""
    path = unquote(match[4] or "")
    return match[1], match[3] and unquote(match[3]), path if match[2] == "tree" else path.rpartition("/")[0]


def _joined(*folders: str | None) -> str:
    parts = [part for each in folders for part in re.split(r"[/\\]", each or "") if part not in ("", ".")]
    if ".." in parts:
        raise InputError(f"The subfolder {'/'.join(parts)} leads out of its source. Give a folder inside it.")
    return "/".join(parts)


def open_source(target: str | os.PathLike[str], revision: str | None = None, subfolder: str | None = None) -> Source:
    """A folder if there is one by that name, or else a hub id or its address."""
    text, path = os.fspath(target), long_path(Path(target).expanduser())
    if text and path.is_dir():
        if revision:
            raise InputError(f"--revision is for hub ids, and {text} is a folder. Leave it out.")
        if not (inner := path / _joined(subfolder)).is_dir():
            raise _no_subfolder(text, _joined(subfolder), _list(path))
        whole = Source(tuple(each.name for each in path.iterdir() if each.is_file()), path) if inner != path else None
        return Source(tuple(filter(_belongs, _list(inner))), folder=inner, whole=whole)
    if path.is_file():
        raise InputError(f"{text} is a file. Give the folder that holds the checkpoint's config and weights.")
    repo, named, within = _address(text)
    if not isinstance(target, str) or not hub.REPO_ID.fullmatch(repo):
        raise InputError(f"There is no folder {text}. Give a checkpoint's folder, or a hub id such as owner/name.")
    subfolder = _joined(within, subfolder if _joined(subfolder) != _joined(within) else None)
    commit, every, caveat = listing(repo, revision or named)
    prefix = f"{subfolder}/" * bool(subfolder)
    names = [name.removeprefix(prefix) for name in every if name.startswith(prefix)]
    if subfolder and not names:
        raise _no_subfolder(repo, subfolder, every)
    whole = Source(tuple(name for name in every if "/" not in name), None, repo, commit) if subfolder else None
    return Source(tuple(filter(_belongs, names)), None, repo, commit, subfolder or None, caveat, whole)


def _no_subfolder(label: str, subfolder: str, names: list[str]) -> InputError:
    folders = sorted({name.rpartition("/")[0] for name in names if name.endswith("config.json") and "/" in name})
    cure = f"These have a config: {list_some(folders, 8)}." if folders else "Leave out --subfolder."
    return InputError(f"{label} has no subfolder {subfolder}. {cure}")
