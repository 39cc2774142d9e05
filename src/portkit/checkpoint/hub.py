"""Talks to the Hugging Face hub, and turns its failures into advice."""

import importlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

from portkit.errors import ConversionError, InputError, PortkitError, first_line
from portkit.system.machine import file_sha256

COMMIT = re.compile(r"[0-9a-f]{40}")
REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
BUSY = (408, 429, 500, 502, 503, 504)
TRIES, FIRST_WAIT, LONGEST_WAIT = 5, 1, 600  # the waits are in seconds
MOST_SKIPPED = 2**20  # bytes, from a server that sends a whole file when it is asked for a part
LOG = logging.getLogger(__name__)
T = TypeVar("T")


class Unreachable(ConversionError):
    """The hub gave no answer."""


@contextmanager
def explained(repo: str, revision: str | None = None, writing: bool = False, file: str = "") -> Iterator[None]:
    from huggingface_hub import constants, errors

    login = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except PortkitError:
        raise
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision}. Check the branch, tag or commit.") from error
    except Exception as error:
        status = status_of(error)
        if writing and (status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError)):
            raise InputError(f"The hub doesn't let you write to {repo}. With a write token, {login}.") from error
        if isinstance(error, errors.GatedRepoError) or status == 403:
            raise InputError(
                f"Access to {repo} is refused. If it is gated, accept its terms at https://huggingface.co/{repo}, "
                f"then {login}. If you have a copy, give its folder instead (to a port: --source FOLDER)."
            ) from error
        if isinstance(error, errors.EntryNotFoundError) and status == 404:
            raise InputError(f"{repo} has no {file or 'such file'}. Check the file's name.") from error
        if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)) or status in (401, 404):
            raise InputError(
                f"{repo} is no folder here, and was not found on the hub. Check the name; if it is private, {login}."
            ) from error
        if isinstance(error, OSError) and error.filename is not None:
            raise
        if constants.HF_HUB_OFFLINE:
            what = f"{file} of {repo}" if file else repo
            raise Unreachable(f"{what} is not in the hub's cache, and HF_HUB_OFFLINE is set. Unset it.") from error
        if status in BUSY:
            when = f"in {asked / 60:.0f} minutes, as it asks" if (asked := _asked_wait(error) or 0) > 90 else "later"
            more = f" Its limits are higher if you {login}." * (status == 429)
            raise Unreachable(f"The hub is busy, and answers {status} for {repo}. Try again {when}.{more}") from error
        raise Unreachable(
            f"{repo} could not be reached on the hub: {first_line(error)}. Check the connection and the free disk "
            "space, and run it again; finished files are kept."
        ) from error


def status_of(error: BaseException | None) -> int | None:
    """The hub's answer, which huggingface_hub may have wrapped in another error."""
    return getattr(_response(error), "status_code", None)


def _response(error: BaseException | None) -> Any:
    return None if error is None else getattr(error, "response", getattr(error.__cause__, "response", None))


def _asked_wait(error: BaseException | None) -> float | None:
    """In seconds, by Retry-After or by the hub's own RateLimit."""
    headers = getattr(_response(error), "headers", {})
    if (stated := headers.get("Retry-After", "").strip()).isdecimal():
        return int(stated)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(stated).timestamp() - time.time())
    return int(match[1]) if (match := re.search(r"r=0; *t=(\d+)", headers.get("RateLimit", ""))) else None


def patiently(call: Callable[[], T], also: Callable[[BaseException], bool] = lambda _: False) -> T:
    """Try again while the hub is busy. huggingface_hub does that for only some requests, and in silence."""
    import tenacity

    def wait(state: Any) -> float:
        asked = _asked_wait(state.outcome.exception())
        return FIRST_WAIT * 2.0 ** (state.attempt_number - 1) if asked is None else asked

    def say(state: Any) -> None:
        status = status_of(state.outcome.exception())
        cause = f"The hub is busy ({status})" if status else "The connection to the hub broke"
        LOG.info("%s. Trying again in %.0f s", cause, state.next_action.sleep)

    def passes(error: BaseException) -> bool:
        return (status_of(error) in BUSY and (_asked_wait(error) or 0) <= LONGEST_WAIT) or also(error)

    retry, stop = tenacity.retry_if_exception(passes), tenacity.stop_after_attempt(TRIES)
    return tenacity.Retrying(retry=retry, stop=stop, wait=wait, before_sleep=say, reraise=True)(call)


def download(repo: str, commit: str, name: str, folder: Path | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    with explained(repo, commit, file=name):
        return Path(patiently(lambda: hf_hub_download(repo, name, revision=commit, local_dir=folder)))


def cached(repo: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repo, name, revision=commit)
    return Path(found) if isinstance(found, str) else None


@dataclass(frozen=True)
class HubFile:
    repo: str
    name: str
    url: str

    @classmethod
    def at(cls, repo: str, commit: str, name: str) -> "HubFile":
        from huggingface_hub import hf_hub_url

        return cls(repo, name, hf_hub_url(repo, name, revision=commit))

    def stated(self) -> tuple[int, str]:
        """Its size, and its ETag: a large file's sha256, or a small one's id in git."""
        from huggingface_hub import get_hf_file_metadata

        with explained(self.repo, file=self.name):
            found = patiently(lambda: get_hf_file_metadata(self.url, timeout=30))
        return found.size or 0, found.etag or ""

    def read(self, start: int, count: int) -> bytearray:
        """These bytes, which the file must have. After a dropped connection it goes on from where it was."""
        from huggingface_hub.errors import OfflineModeIsEnabled

        data = bytearray()

        def dropped(error: BaseException) -> bool:
            final = isinstance(error, (PortkitError, OfflineModeIsEnabled)) or not isinstance(error, Exception)
            return not final and status_of(error) is None

        def some_more() -> None:
            had = len(data)
            try:
                self._receive(data, start + had, start + count)
            except Exception as error:
                if len(data) == had or not dropped(error):
                    raise
            if len(data) == had:
                raise ConnectionError("its answer was empty")

        with explained(self.repo, file=self.name):
            while len(data) < count:
                patiently(some_more, dropped)
        return data

    def _receive(self, data: bytearray, start: int, stop: int) -> None:
        with _opened(self.url, {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}) as (sent, chunks):
            position = int(match[1]) if (match := re.match(r"bytes (\d+)-", sent.get("Content-Range", ""))) else 0
            if not start - MOST_SKIPPED <= position <= start:
                raise ConversionError(
                    f"The server of {self.repo} ignores requests for a part of a file, so {self.name} has to be "
                    "downloaded whole. `portkit convert` does that, without --stream."
                )
            for chunk in chunks:
                data += memoryview(chunk)[max(0, start - position) : stop - position]
                if (position := position + len(chunk)) >= stop and not match:
                    return


@contextmanager
def _opened(url: str, more: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """An answer's headers, and its body as it arrives. huggingface_hub's session is requests' before 1.0."""
    utils: Any = importlib.import_module("huggingface_hub.utils")
    session, options = utils.get_session(), {"headers": utils.build_hf_headers() | more, "timeout": 60}
    newer = callable(session.stream)
    with session.stream("GET", url, **options) if newer else session.get(url, stream=True, **options) as response:
        utils.hf_raise_for_status(response)
        yield response.headers, response.iter_bytes() if newer else response.iter_content(2**16)


def stated_sha256(repo: str, commit: str, name: str) -> str:
    """A small file has none, and is downloaded and hashed."""
    etag = HubFile.at(repo, commit, name).stated()[1]
    return etag if re.fullmatch(r"[0-9a-f]{64}", etag) else file_sha256(download(repo, commit, name))
