"""Talks to the Hugging Face hub, and turns its failures into advice."""

import importlib
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from portkit.errors import ConversionError, InputError, PortkitError, first_line
from portkit.system.machine import file_sha256

COMMIT = re.compile(r"[0-9a-f]{40}")
REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
BUSY = (408, 429, 500, 502, 503, 504)
EXPIRED = (400, 401, 403, 404, 410)  # what storage servers answer to an old signed address
TRIES, FIRST_WAIT, LONGEST_WAIT = 5, 1, 600  # the waits are in seconds
MOST_SKIPPED = 2**20  # bytes, from a server that sends a whole file when it is asked for a part
LOG = logging.getLogger(__name__)
T = TypeVar("T")

_redirects: dict[str, str] = {}  # from a file's /resolve/ address to where its bytes are served
_resolving = threading.Lock()


class Unreachable(ConversionError):
    """The hub gave no answer."""


@contextmanager
def explain_errors(repo: str, revision: str | None = None, writing: bool = False, file: str = "") -> Iterator[None]:
    from huggingface_hub import constants, errors

    login = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except PortkitError:
        raise
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision}. Check the branch, tag or commit.") from error
    except Exception as error:
        status, reason = status_of(error), _reason(error)
        says = f' The hub says: "{reason}"' if reason else ""
        if writing and status in (402, 403) and reason:  # a full quota as well as a token that may only read
            raise InputError(f"Writing to {repo} is refused.{says} Put that right, and run it again.") from error
        if writing and (status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError)):
            raise InputError(f"Writing to {repo} is refused.{says} With a write token, {login}.") from error
        if isinstance(error, errors.GatedRepoError) or status == 403:
            raise InputError(
                f"Access to {repo} is refused.{says} If it is gated, accept its terms at "
                f"https://huggingface.co/{repo}, then {login}. If you have a copy, give its folder instead "
                "(to a port: --source FOLDER)."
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
            raise Unreachable(
                f"The hub is busy, and answers {status} for {repo}.{says} Try again {when}.{more}"
            ) from error
        if _is_not_json(error):
            raise Unreachable(f"The hub answers with an error page for {repo}. Try again later.") from error
        # huggingface_hub raises ValueError for a card that the hub finds invalid, and for a file that it won't store.
        if (status and status < 500) or (writing and isinstance(error, ValueError)):
            raise InputError(
                f'The hub rejects the request for {repo}: "{reason or first_line(error)}" Put that right, and run it '
                "again; finished files are kept."
            ) from error
        raise Unreachable(
            f"{repo} could not be reached on the hub: {first_line(error)}. Check the connection and the free disk "
            "space, and run it again; finished files are kept."
        ) from error


def status_of(error: BaseException | None) -> int | None:
    """The hub's answer, which huggingface_hub may have wrapped in another error."""
    return getattr(_response(error), "status_code", None)


def _reason(error: BaseException) -> str:
    """Return the hub's own words for a refusal, on one line."""
    cause = error.__cause__ or error.__context__
    stated = getattr(error, "server_message", None) or getattr(cause, "server_message", None)
    return " ".join((stated or "").split())[:400]


def _is_not_json(error: BaseException) -> bool:
    """Return whether huggingface_hub parsed an error page as JSON, as it does before it looks at a card's status."""
    return isinstance(error, json.JSONDecodeError)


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


def with_retries(call: Callable[[], T], also: Callable[[BaseException], bool] = lambda _: False) -> T:
    """Try again while the hub is busy. huggingface_hub does that for only some requests, and in silence."""
    import tenacity

    def wait(state: Any) -> float:
        # The hub rounds its wait down to whole seconds, so waiting just that long may be too short.
        asked = _asked_wait(state.outcome.exception()) or 0
        return float(max(asked + FIRST_WAIT, FIRST_WAIT * 2 ** (state.attempt_number - 1)))

    def say(state: Any) -> None:
        status = status_of(state.outcome.exception())
        cause = f"The hub is busy ({status})" if status else "The connection to the hub broke"
        LOG.info("%s. Trying again in %.0f s", cause, state.next_action.sleep)

    def passes(error: BaseException) -> bool:
        is_busy = status_of(error) in BUSY and (_asked_wait(error) or 0) <= LONGEST_WAIT
        return is_busy or _is_not_json(error) or also(error)

    retry, stop = tenacity.retry_if_exception(passes), tenacity.stop_after_attempt(TRIES)
    return tenacity.Retrying(retry=retry, stop=stop, wait=wait, before_sleep=say, reraise=True)(call)


def download(repo: str, commit: str, name: str, folder: Path | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    if name.endswith((".safetensors", ".bin")) and not cached(repo, commit, name):
        LOG.info("Downloading %s of %s", name, repo)
    with explain_errors(repo, commit, file=name):
        return Path(with_retries(lambda: hf_hub_download(repo, name, revision=commit, local_dir=folder)))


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
        found = self._resolve()
        return found.size or 0, found.etag or ""

    def _resolve(self) -> Any:
        """Ask the hub for the file's metadata, and keep the signed address that it redirects to."""
        from huggingface_hub import get_hf_file_metadata

        with explain_errors(self.repo, file=self.name):
            found = with_retries(lambda: get_hf_file_metadata(self.url, timeout=30, headers={"Accept": "*/*"}))
        _redirects[self.url] = found.location or self.url
        return found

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

        with explain_errors(self.repo, file=self.name):
            while len(data) < count:
                with_retries(some_more, dropped)
        return data

    def _receive(self, data: bytearray, start: int, stop: int) -> None:
        """Append a range to `data`. The hub limits requests to /resolve/, so its redirect is used until it expires."""
        if address := _redirects.get(self.url):
            try:
                return self._receive_from(address, data, start, stop)
            except Exception as error:
                if status_of(error) not in EXPIRED:
                    raise
        with _resolving:
            if _redirects.get(self.url) == address:  # or else another thread has renewed it
                self._resolve()
        return self._receive_from(_redirects[self.url], data, start, stop)

    def _receive_from(self, address: str, data: bytearray, start: int, stop: int) -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        # The user's token goes to the hub alone.
        headers = build_hf_headers(token=None if urlsplit(address)[:2] == urlsplit(self.url)[:2] else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with _opened(address, headers) as (sent, chunks):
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
def _opened(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """An answer's headers, and its body as it arrives. huggingface_hub's session is requests' before 1.0."""
    utils: Any = importlib.import_module("huggingface_hub.utils")
    session, options = utils.get_session(), {"headers": headers, "timeout": 60}
    newer = callable(session.stream)
    with session.stream("GET", url, **options) if newer else session.get(url, stream=True, **options) as response:
        utils.hf_raise_for_status(response)
        yield response.headers, response.iter_bytes() if newer else response.iter_content(2**16)


def stated_sha256(repo: str, commit: str, name: str) -> str:
    """A small file has none, and is downloaded and hashed."""
    etag = HubFile.at(repo, commit, name).stated()[1]
    return etag if re.fullmatch(r"[0-9a-f]{64}", etag) else file_sha256(download(repo, commit, name))
