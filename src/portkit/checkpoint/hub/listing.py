"""Resolves a hub revision to a commit and its file names, falling back to cached listings if the hub is unreachable."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from portkit.checkpoint.hub import client as hub
from portkit.system.cache import DiskCache


class Listing(NamedTuple):
    commit: str
    names: list[str]
    caveat: str = ""  # a warning, if the listing may be stale or incomplete


def _listings() -> DiskCache:
    from huggingface_hub import constants

    return DiskCache(f"hub/{quote(constants.ENDPOINT, safe='')}")


def _key(repo: str, revision: str) -> str:
    return quote(f"{repo}@{revision}.json", safe="")


def _load_listing(repo: str, revision: str) -> Listing | None:
    match _listings().get(_key(repo, revision)):
        case [str(commit), [*names]] if hub.COMMIT.fullmatch(commit) and all(type(n) is str for n in names):
            return Listing(commit, names)
    return None


def fresh_listing(repo: str, revision: str | None) -> Listing:
    from huggingface_hub import HfApi

    with hub.explain_errors(repo, revision := revision or "main"):
        info = hub.with_retries(lambda: HfApi().model_info(repo, revision=revision, timeout=30))
    result = Listing(str(info.sha), sorted(file.rfilename for file in info.siblings or ()))
    for key in {revision, result.commit}:
        _listings().put(_key(repo, key), result[:2])
    return result


def listing(repo: str, revision: str | None) -> Listing:
    revision = revision or "main"
    if hub.COMMIT.fullmatch(revision) and (known := _load_listing(repo, revision)):
        return known
    try:
        return fresh_listing(repo, revision)
    except hub.Unreachable as error:
        if not (fallback := _offline_listing(repo, revision)):
            raise
        reason = "The hub is busy" if hub.status_of(error.__cause__) else "The hub is offline"
        used = f"{reason}, so {repo} is taken at the commit {fallback.commit}, as remembered from earlier."
        stale = f" Its {revision} may have moved since." * (revision != fallback.commit)
        return fallback._replace(caveat=used + stale + fallback.caveat)


def _offline_listing(repo: str, revision: str) -> Listing | None:
    """Return a listing from portkit's cache or the hub's cache, preferring one with cached weights, then the newer."""
    from huggingface_hub import snapshot_download

    candidates = []
    if saved := _load_listing(repo, revision):
        candidates.append((_listings().path(_key(repo, revision)).stat().st_mtime, saved))
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        partial = " Only its files in the hub's cache are known; if it has others, such as a card, the result differs."
        candidates.append(
            (folder.stat().st_mtime, _load_listing(repo, folder.name) or Listing(folder.name, names, partial))
        )

    def has_weights(option: Listing) -> bool:
        return any(hub.cached(repo, option.commit, n) for n in option.names if n.endswith((".safetensors", ".bin")))

    return max(candidates, key=lambda each: (has_weights(each[1]), each[0]))[1] if candidates else None
