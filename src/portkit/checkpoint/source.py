"""Where a checkpoint's files come from: a folder, or one commit of a hub repository."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from portkit.checkpoint import hub
from portkit.errors import InputError

# Other runs, other formats and bookkeeping: never part of the checkpoint itself.
OTHER_FOLDERS = re.compile(r"\..*|checkpoint-\d+|global_step\d+|runs|wandb|onnx|openvino|coreml|original|__pycache__")
DEPTH = 2


@dataclass(frozen=True)
class Source:
    names: tuple[str, ...]
    folder: Path | None = None
    repo: str | None = None
    revision: str | None = None

    @property
    def label(self) -> str:
        return str(self.folder or self.repo)

    def is_same(self, other: "Source") -> bool:
        return self.folder.samefile(other.folder) if self.folder and other.folder else self == other

    def path(self, name: str) -> Path:
        """The file on this machine, downloaded if need be."""
        if self.folder:
            return self.folder / name
        assert self.repo and self.revision
        return hub.download(self.repo, self.revision, name)


def _belongs(name: str) -> bool:
    *folders, file = name.split("/")
    return len(folders) <= DEPTH and not file.startswith(".") and not any(map(OTHER_FOLDERS.fullmatch, folders))


def _list(folder: Path, prefix: str = "") -> list[str]:
    names = []
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            names.append(prefix + entry.name)
        elif _belongs(f"{prefix}{entry.name}/file") and os.access(entry, os.R_OK | os.X_OK):
            names += _list(entry, f"{prefix}{entry.name}/")
    return names


def open_source(target: str | os.PathLike[str], revision: str | None = None) -> Source:
    """A folder if there is one by that name, or else a hub id."""
    text, path = os.fspath(target), Path(target).expanduser()
    if text and path.is_dir():
        if revision:
            raise InputError(f"--revision is for hub ids, and {text} is a folder. Leave it out.")
        return Source(tuple(filter(_belongs, _list(path))), folder=path.absolute())
    if path.is_file():
        raise InputError(f"{text} is a file. Give the folder that holds the checkpoint's config and weights.")
    text = re.sub(r"^https://(huggingface|hf)\.co/([^/]+(/[^/]+)?)/?$", r"\2", text)
    if not isinstance(target, str) or not hub.REPO_ID.fullmatch(text):
        raise InputError(f"There is no folder {text}. Give a checkpoint's folder, or a hub id such as owner/name.")
    commit, names = hub.listing(text, revision)
    return Source(tuple(filter(_belongs, names)), repo=text, revision=commit)
