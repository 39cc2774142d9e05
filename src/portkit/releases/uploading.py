"""Sends files to the hub, a commit for each set, so that a second run sends only what is still missing."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from portkit.checkpoint import hub
from portkit.checkpoint.listing import fresh_listing
from portkit.errors import ConversionError, InputError, some
from portkit.events import Reporter
from portkit.releases.card import is_ours
from portkit.releases.record import CARD
from portkit.system.machine import file_sha256, pieces_of


@dataclass(frozen=True)
class Destination:
    repo: str
    branch: str | None = None
    public: bool = False  # if it has to be made
    replace_card: bool = False

    def opened(self) -> "Destination":
        """It is made if need be. The result has the owner's name, which the user may have left out."""
        from huggingface_hub import HfApi

        if not hub.REPO_ID.fullmatch(self.repo):
            raise InputError(f"{self.repo} is no name for a repository. Give one such as owner/name-GGUF.")
        with hub.explained(self.repo, self.branch, writing=True):
            made = hub.patiently(lambda: HfApi().create_repo(self.repo, private=not self.public, exist_ok=True))
            repo = self.repo if "/" in self.repo else made.repo_id
            if self.branch not in (None, "main"):
                hub.patiently(lambda: HfApi().create_branch(repo, branch=str(self.branch), exist_ok=True))
        return replace(self, repo=repo)


def _is_there(path: Path, etag: str, sha256: str | None) -> bool:
    """The hub states a large file's sha256, and a small one's id in git."""
    if len(etag) == 64:
        return etag == (sha256 or file_sha256(path))
    blob = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    for piece in pieces_of(path):
        blob.update(piece)
    return etag == blob.hexdigest()


def upload(
    to: Destination,
    sets: Iterable[Mapping[str, Path]],
    texts: Mapping[str, Path],
    hashes: Mapping[str, str],
    reporter: Reporter,
    is_replaceable: Callable[[str, bytes], bool] = lambda _, data: is_ours(data),
) -> str:
    """`texts` follow the sets, and the card last of all. `hashes` are those already known. Returns the last commit."""
    from huggingface_hub import CommitOperationAdd, HfApi

    commit, names, _ = fresh_listing(to.repo, to.branch)

    def differing(files: Mapping[str, Path]) -> dict[str, Path]:
        stated = {name: hub.HubFile.at(to.repo, commit, name).stated()[1] for name in files if name in names}
        return {
            n: path for n, path in files.items() if n not in stated or not _is_there(path, stated[n], hashes.get(n))
        }

    def send(files: Mapping[str, Path]) -> None:
        operations = [CommitOperationAdd(name, path) for name, path in files.items()]
        HfApi().create_commit(to.repo, operations, commit_message=f"Add {some(files, 1)}", revision=to.branch)

    texts = dict(texts)
    for name in differing({name: path for name, path in texts.items() if name in names and not to.replace_card}):
        if not is_replaceable(name, hub.download(to.repo, commit, name).read_bytes()):
            reporter.warn(f"{to.repo} has a {name} of its own, which stays. --replace-card replaces it.")
            del texts[name]
    last = {CARD: texts.pop(CARD)} if CARD in texts else {}
    sets = list(filter(None, [*sets, texts, last]))
    for number, files in enumerate(sets):
        if missing := differing(files):
            reporter.step(f"Uploading {some(missing, 1)} to {to.repo} ({number + 1} of {len(sets)})")
            with hub.explained(to.repo, to.branch, writing=True):
                hub.patiently(partial(send, missing))
    reporter.step("Checking the hub's hashes")
    commit, names, _ = fresh_listing(to.repo, to.branch)
    if wrong := [name for files in sets for name in differing(files)]:
        raise ConversionError(f"After the upload, {to.repo} has other bytes for {some(wrong)}. Run it again.")
    return commit
