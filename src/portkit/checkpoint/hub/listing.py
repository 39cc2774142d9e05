"""Resolves a hub id's revision to a commit and its files, from the hub or else from what is remembered."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from portkit.checkpoint.hub import client as hub
from portkit.system.cache import DiskCache


class Listing(NamedTuple):
    commit: str
    names: list[str]
    caveat: str = ""  # why it may not be what the hub would say


def _listings() -> DiskCache:
    from huggingface_hub import constants

    return DiskCache(f"hub/{quote(constants.ENDPOINT, safe='')}")


def _key(repo: str, revision: str) -> str:
    return quote(f"{repo}@{revision}.json", safe="")


def _recalled(repo: str, revision: str) -> Listing | None:
    match _listings().get(_key(repo, revision)):
        case [str(commit), [*names]] if hub.COMMIT.fullmatch(commit) and all(type(n) is str for n in names):
            return Listing(commit, names)
    return None


def fresh_listing(repo: str, revision: str | None) -> Listing:
    from huggingface_hub import HfApi

    with hub.explain_errors(repo, revision := revision or "main"):
        info = hub.with_retries(lambda: HfApi().model_info(repo, revision=revision, timeout=30))
    found = Listing(str(info.sha), sorted(file.rfilename for file in info.siblings or ()))
    for key in {revision, found.commit}:
        _listings().put(_key(repo, key), found[:2])
    return found


def listing(repo: str, revision: str | None) -> Listing:
    revision = revision or "main"
    if hub.COMMIT.fullmatch(revision) and (known := _recalled(repo, revision)):
        return known
    try:
        return fresh_listing(repo, revision)
    except hub.Unreachable as error:
        if not (found := _from_memory(repo, revision)):
            raise
        reason = "The hub is busy" if hub.status_of(error.__cause__) else "The hub is offline"
        used = f"{reason}, so {repo} is taken at the commit {found.commit}, as remembered from earlier."
        stale = f" Its {revision} may have moved since." * (revision != found.commit)
        return found._replace(caveat=used + stale + found.caveat)


def _from_memory(repo: str, revision: str) -> Listing | None:
    """Ours, or what other programs left in the hub's cache: the one that has weights, and else the newer."""
    from huggingface_hub import snapshot_download

    candidates = []
    if ours := _recalled(repo, revision):
        candidates.append((_listings().path(_key(repo, revision)).stat().st_mtime, ours))
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        partial = " Only its files in the hub's cache are known; if it has others, such as a card, the result differs."
        candidates.append(
            (folder.stat().st_mtime, _recalled(repo, folder.name) or Listing(folder.name, names, partial))
        )

    def has_weights(found: Listing) -> bool:
        return any(hub.cached(repo, found.commit, n) for n in found.names if n.endswith((".safetensors", ".bin")))

    return max(candidates, key=lambda each: (has_weights(each[1]), each[0]))[1] if candidates else None
