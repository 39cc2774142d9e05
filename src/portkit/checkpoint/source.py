"""Opens the source of a checkpoint's files: a local folder, or one commit of a hub repository."""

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
    caveat: str = field(default="", compare=False)  # a warning, if the hub didn't confirm the commit
    whole: "Source | None" = field(default=None, compare=False)  # for a subfolder, the source's top-level files

    @property
    def label(self) -> str:
        return str(self.folder or "/".join(filter(None, (self.repo, self.subfolder))))

    def is_same(self, other: "Source") -> bool:
        return self.folder.samefile(other.folder) if self.folder and other.folder else self == other

    def path(self, name: str) -> Path:
        """Return a file's local path, downloading the file if necessary."""
        return self.folder / name if self.folder else hub.download(*self.on_hub(name))

    def on_hub(self, name: str) -> tuple[str, str, str]:
        """Return the repository, the commit, and the file's full path in the repository."""
        assert self.repo and self.revision
        return self.repo, self.revision, _join_folders(self.subfolder, name)

    def is_here(self, name: str) -> bool:
        return bool(self.folder or hub.cached(*self.on_hub(name)))


def _is_checkpoint_file(name: str) -> bool:
    *folders, file = name.split("/")
    return len(folders) <= DEPTH and not file.startswith(".") and not any(map(OTHER_FOLDERS.fullmatch, folders))


def _list_files(folder: Path, prefix: str = "") -> list[str]:
    names = []
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            names.append(prefix + entry.name)
        elif _is_checkpoint_file(f"{prefix}{entry.name}/file") and os.access(entry, os.R_OK | os.X_OK):
            is_release = (entry / "release.json").exists() and any(entry.glob("*.gguf.manifest.json"))
            names += [] if is_release else _list_files(entry, f"{prefix}{entry.name}/")
    return names


def hub_hosts() -> str:
    """Return a pattern for the start of an address on the hub."""
    from huggingface_hub import constants

    return rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co|{re.escape(constants.ENDPOINT)}"


def _parse_url(text: str) -> tuple[str, str | None, str]:
    """Parse a hub URL into its repository id, revision and folder. Other text is returned as the id."""
    page = r"/(tree|blob|resolve|commit)/(refs/\w+/[^/?#]+|[^/?#]+)/?([^?#]*)"
    if not (match := re.fullmatch(rf"(?:{hub_hosts()})/([^/?#]+(?:/[^/?#]+)??)(?:{page})?/?(?:[?#].*)?", text.strip())):
        return text, None, ""
    path = unquote(match[4] or "")
    return match[1], match[3] and unquote(match[3]), path if match[2] == "tree" else path.rpartition("/")[0]


def _join_folders(*folders: str | None) -> str:
    parts = [part for each in folders for part in re.split(r"[/\\]", each or "") if part not in ("", ".")]
    if ".." in parts:
        raise InputError(f"The subfolder {'/'.join(parts)} leads out of its source. Give a folder inside it.")
    return "/".join(parts)


def open_source(target: str | os.PathLike[str], revision: str | None = None, subfolder: str | None = None) -> Source:
    """Open `target` as a local folder if one exists, and otherwise as a hub id or URL."""
    text, path = os.fspath(target), long_path(Path(target).expanduser())
    if text and path.is_dir():
        if revision:
            raise InputError(f"--revision is for hub ids, and {text} is a folder. Leave it out.")
        if not (inner := path / _join_folders(subfolder)).is_dir():
            raise _no_subfolder(text, _join_folders(subfolder), _list_files(path))
        whole = Source(tuple(each.name for each in path.iterdir() if each.is_file()), path) if inner != path else None
        return Source(tuple(filter(_is_checkpoint_file, _list_files(inner))), folder=inner, whole=whole)
    if path.is_file():
        raise InputError(f"{text} is a file. Give the folder that holds the checkpoint's config and weights.")
    repo, url_revision, url_folder = _parse_url(text)
    if not isinstance(target, str) or not hub.REPO_ID.fullmatch(repo):
        raise InputError(f"There is no folder {text}. Give a checkpoint's folder, or a hub id such as owner/name.")
    subfolder = _join_folders(url_folder, subfolder if _join_folders(subfolder) != _join_folders(url_folder) else None)
    commit, all_names, caveat = listing(repo, revision or url_revision)
    prefix = f"{subfolder}/" * bool(subfolder)
    names = [name.removeprefix(prefix) for name in all_names if name.startswith(prefix)]
    if subfolder and not names:
        raise _no_subfolder(repo, subfolder, all_names)
    whole = Source(tuple(name for name in all_names if "/" not in name), None, repo, commit) if subfolder else None
    return Source(tuple(filter(_is_checkpoint_file, names)), None, repo, commit, subfolder or None, caveat, whole)


def _no_subfolder(label: str, subfolder: str, names: list[str]) -> InputError:
    folders = sorted({name.rpartition("/")[0] for name in names if name.endswith("config.json") and "/" in name})
    advice = f"These have a config: {list_some(folders, 8)}." if folders else "Leave out --subfolder."
    return InputError(f"{label} has no subfolder {subfolder}. {advice}")
