"""Uploads files to a hub repository, one commit per output, so that an interrupted upload can resume."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portkit.checkpoint.hub import client as hub
from portkit.checkpoint.hub.listing import Listing, fresh_listing
from portkit.conversion.manifest import SUFFIX, Origin
from portkit.conversion.replacing import require_replaceable, unchanged_outputs
from portkit.errors import ConversionError, InputError, list_some
from portkit.events import Reporter
from portkit.releases.record import CARD
from portkit.system.hashes import cached_sha256
from portkit.system.workspace import workspace


@dataclass(frozen=True)
class Destination:
    repo: str
    branch: str | None = None
    public: bool | None = None  # None: a new repository is private, and an existing one stays as it is
    replace_card: bool = False
    overwrite: bool = False

    def open(self, cards: Sequence[str], reporter: Reporter) -> "Repository":
        """Validate the cards on the hub, create the repository if it is missing, and check for write access."""
        from huggingface_hub import CommitOperationAdd, HfApi, ModelCard

        if not hub.REPO_ID.fullmatch(self.repo):
            raise InputError(f"{self.repo} is not a valid repository name. Give one such as owner/name-GGUF.")
        api = HfApi()
        with hub.explain_errors(self.repo, self.branch, writing=True):
            for text in cards:
                hub.with_retries(ModelCard(text, ignore_metadata_errors=True).validate)
            created = hub.with_retries(lambda: api.create_repo(self.repo, private=not self.public, exist_ok=True))
            repo = self.repo if "/" in self.repo else created.repo_id
            # create_repo succeeds on a read-only repository. This call needs write access, and uploads nothing.
            hub.with_retries(lambda: api.preupload_lfs_files(repo, [CommitOperationAdd(CARD, b"\n")]))
            private = hub.with_retries(lambda: api.model_info(repo, timeout=30)).private
            if private is not None and self.public == private:
                state, flag = ("private", "--public") if private else ("public", "--private")
                raise InputError(
                    f"{repo} exists and is {state}, and portkit changes no repository's visibility. "
                    f"Change it at https://huggingface.co/{repo}/settings, or leave out {flag}."
                )
            if self.branch not in (None, "main"):
                hub.with_retries(lambda: api.create_branch(repo, branch=str(self.branch), exist_ok=True))
        reporter.step(f"The upload goes to the {'private' if private else 'public'} repository {repo}")
        return Repository(repo, self, reporter, fresh_listing(repo, self.branch))


@dataclass
class Repository:
    """The files at the head of the destination's branch. It is a `Store` for the rule in `conversion.replacing`."""

    repo: str
    to: Destination
    reporter: Reporter
    head: Listing
    _hashes: dict[str, str] = field(default_factory=dict)

    def refresh(self) -> None:
        self.head, self._hashes = fresh_listing(self.repo, self.to.branch), {}

    @property
    def names(self) -> list[str]:
        return self.head.names

    def label(self, name: str) -> str:
        return f"{name} in {self.repo}"

    def path(self, name: str) -> Path:
        return hub.download(self.repo, self.head.commit, name)

    def sha256(self, name: str) -> str | None:
        if name in self.names and name not in self._hashes:
            self._hashes[name] = hub.stated_sha256(self.repo, self.head.commit, name)
        return self._hashes.get(name)

    def require_replaceable(
        self, whole: str, hashes: Mapping[str, str | None], origins: Callable[[], list[Origin]] | None = None
    ) -> None:
        """Check that an output may replace its files on the hub. `hashes` has the new hashes, where known."""
        if not self.to.overwrite:
            differing = [name for name, digest in hashes.items() if self.sha256(name) != digest]
            require_replaceable(self, whole, differing, origins=origins)

    def send_output(
        self, whole: str, files: Mapping[str, Path], manifest: Path, origins: Callable[[], list[Origin]] | None = None
    ) -> None:
        """Upload an output with its manifest, and delete the older version's leftover files in the same commit."""
        self.require_replaceable(whole, {name: cached_sha256(path) for name, path in files.items()}, origins)
        superseded = [name for name in unchanged_outputs(self, whole) if name not in files]
        self._commit({**files, whole + SUFFIX: manifest}, superseded)

    def send_texts(self, texts: Mapping[str, bytes], outdated: Sequence[str]) -> None:
        """Upload the description files. The card goes last, so that it never lists a file that isn't there."""
        with workspace() as scratch:
            for name, data in texts.items():
                (scratch / name).write_bytes(data)
            self._commit({name: scratch / name for name in texts if name != CARD}, outdated)
            self._commit({name: scratch / name for name in texts if name == CARD}, ())

    def _commit(self, files: Mapping[str, Path], removed: Sequence[str]) -> None:
        hashes = {name: cached_sha256(path) for name, path in files.items()}
        missing = {name: files[name] for name in files if self.sha256(name) != hashes[name]}
        self._create_commit(missing, removed)
        if wrong := [name for name in missing if self.sha256(name) != hashes[name]]:
            self._create_commit({}, [name for name in wrong if name in self.names])
            raise ConversionError(
                f"After the upload, {self.repo} had other bytes for {list_some(wrong)}, so that was removed. "
                "Run it again."
            )

    def _create_commit(self, files: Mapping[str, Path], removed: Sequence[str]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        def send() -> None:
            added = [CommitOperationAdd(name, path) for name, path in files.items()]
            operations: list[Any] = [*added, *map(CommitOperationDelete, removed)]
            message = f"Add {list_some(files, 1)}" if files else f"Remove {list_some(removed, 1)}"
            HfApi().create_commit(self.repo, operations, commit_message=message, revision=self.to.branch)

        if removed:
            self.reporter.step(f"Removing {', '.join(removed)} from {self.repo}")
        if files:
            self.reporter.step(f"Uploading {', '.join(files)} to {self.repo}")
        if files or removed:
            with hub.explain_errors(self.repo, self.to.branch, writing=True):
                hub.with_retries(send)
            self.refresh()
