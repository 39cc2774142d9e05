"""Talks to the Hugging Face hub, and turns its failures into advice."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from portkit.errors import ConversionError, InputError, PortkitError, first_line
from portkit.system.machine import cache_dir, file_sha256
from portkit.system.workspace import write_atomically

COMMIT = re.compile(r"[0-9a-f]{40}")
REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Unreachable(ConversionError):
    """The hub gave no answer."""


@contextmanager
def explained(repo: str, revision: str | None = None, writing: bool = False) -> Iterator[None]:
    from huggingface_hub import errors

    login = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except PortkitError:
        raise
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision}. Check the branch, tag or commit.") from error
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if writing and (status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError)):
            raise InputError(f"The hub doesn't let you write to {repo}. With a write token, {login}.") from error
        if isinstance(error, errors.GatedRepoError) or status == 403:
            raise InputError(
                f"Access to {repo} is refused. If it is gated, accept its terms at https://huggingface.co/{repo}, "
                f"then {login}. If you have a copy, give its folder instead (to a port: --source FOLDER)."
            ) from error
        if isinstance(error, errors.EntryNotFoundError) and status == 404:
            raise InputError(f"{repo} has no such file at {revision}. Check the file's name.") from error
        if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)) or status in (401, 404):
            raise InputError(
                f"{repo} is no folder here, and was not found on the hub. Check the name; if it is private, {login}."
            ) from error
        if isinstance(error, OSError) and error.filename is not None:
            raise
        raise Unreachable(
            f"{repo} could not be reached on the hub: {first_line(error)}. Check the connection and the free disk "
            "space, and run it again; finished files are kept."
        ) from error


def listing(repo: str, revision: str | None, fresh: bool = False) -> tuple[str, list[str]]:
    """The commit that `revision` names, and its files. Answers are remembered, so that later runs work offline."""
    from huggingface_hub import HfApi, constants

    def memo(key: str) -> Path:
        return cache_dir("hub", quote(constants.ENDPOINT, safe="")) / quote(f"{repo}@{key}.json", safe="")

    revision = revision or "main"
    if fresh or not (COMMIT.fullmatch(revision) and memo(revision).exists()):
        try:
            with explained(repo, revision):
                info = HfApi().model_info(repo, revision=revision, timeout=30)
        except Unreachable:
            if fresh or not memo(revision).exists():
                raise
        else:
            answer = str(info.sha), sorted(file.rfilename for file in info.siblings or ())
            with suppress(OSError):
                for key in {revision, answer[0]}:
                    write_atomically(memo(key), json.dumps(answer))
            return answer
    commit, names = json.loads(memo(revision).read_text())
    return commit, names


def download(repo: str, commit: str, name: str, folder: Path | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    with explained(repo, commit):
        return Path(hf_hub_download(repo, name, revision=commit, local_dir=folder))


def stated_sha256(repo: str, commit: str, name: str) -> str:
    """The hub gives a large file's sha256 as its ETag. A small one is downloaded and hashed."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with explained(repo, commit):
        etag = get_hf_file_metadata(hf_hub_url(repo, name, revision=commit), timeout=30).etag or ""
    return etag if re.fullmatch(r"[0-9a-f]{64}", etag) else file_sha256(download(repo, commit, name))


def cached(repo: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repo, name, revision=commit)
    return Path(found) if isinstance(found, str) else None


def read_range(repo: str, commit: str, name: str, start: int, count: int) -> tuple[bytes, int]:
    """Some bytes of a file, and its whole size."""
    from huggingface_hub import hf_hub_url, utils

    with explained(repo, commit):
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}  # type: ignore[attr-defined]
        session = utils.get_session()  # type: ignore[attr-defined]
        response = session.get(hf_hub_url(repo, name, revision=commit), headers=headers, timeout=60)
        utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
        total = response.headers.get("Content-Range", "").rpartition("/")[2]
        return response.content[0 if total else start :][:count], int(total or len(response.content))
