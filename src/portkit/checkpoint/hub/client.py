"""Sends requests to the Hugging Face hub, with retries, and turns failures into errors that say what to do."""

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
EXPIRED = (400, 401, 403, 404, 410)  # what storage servers return for an expired signed URL
TRIES, FIRST_WAIT, LONGEST_WAIT = 5, 1, 600  # the waits are in seconds
MOST_SKIPPED = 2**20  # the most bytes to discard when a server ignores Range and sends the whole file
LOG = logging.getLogger(__name__)
T = TypeVar("T")

_redirects: dict[str, str] = {}  # from a file's /resolve/ address to where its bytes are served
_resolving = threading.Lock()


class Unreachable(ConversionError):
    """The hub is offline, busy or can't be reached."""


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
        if writing and status in (402, 403) and reason:  # a full quota, or a read-only token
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
            when = f"in {wait / 60:.0f} minutes, as it asks" if (wait := _requested_wait(error) or 0) > 90 else "later"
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
    """Return the HTTP status behind an error, even if huggingface_hub wrapped it in another error."""
    return getattr(_response(error), "status_code", None)


def _reason(error: BaseException) -> str:
    """Return the hub's error message, on one line."""
    cause = error.__cause__ or error.__context__
    message = getattr(error, "server_message", None) or getattr(cause, "server_message", None)
    return " ".join((message or "").split())[:400]


def _is_not_json(error: BaseException) -> bool:
    """Return whether huggingface_hub parsed an error page as JSON. For cards it parses before checking the status."""
    return isinstance(error, json.JSONDecodeError)


def _response(error: BaseException | None) -> Any:
    return None if error is None else getattr(error, "response", getattr(error.__cause__, "response", None))


def _requested_wait(error: BaseException | None) -> float | None:
    """Return how many seconds the hub asks us to wait, from its Retry-After or RateLimit header."""
    headers = getattr(_response(error), "headers", {})
    if (retry_after := headers.get("Retry-After", "").strip()).isdecimal():
        return int(retry_after)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return int(match[1]) if (match := re.search(r"r=0; *t=(\d+)", headers.get("RateLimit", ""))) else None


def with_retries(call: Callable[[], T], also: Callable[[BaseException], bool] = lambda _: False) -> T:
    """Run `call`, retrying while the hub is busy. huggingface_hub retries only some requests, and silently."""
    import tenacity

    def wait(state: Any) -> float:
        # The hub rounds its wait down to whole seconds, so waiting just that long may be too short.
        requested = _requested_wait(state.outcome.exception()) or 0
        return float(max(requested + FIRST_WAIT, FIRST_WAIT * 2 ** (state.attempt_number - 1)))

    def log_retry(state: Any) -> None:
        status = status_of(state.outcome.exception())
        cause = f"The hub is busy ({status})" if status else "The connection to the hub broke"
        LOG.info("%s. Trying again in %.0f s", cause, state.next_action.sleep)

    def is_retryable(error: BaseException) -> bool:
        is_busy = status_of(error) in BUSY and (_requested_wait(error) or 0) <= LONGEST_WAIT
        return is_busy or _is_not_json(error) or also(error)

    retry, stop = tenacity.retry_if_exception(is_retryable), tenacity.stop_after_attempt(TRIES)
    return tenacity.Retrying(retry=retry, stop=stop, wait=wait, before_sleep=log_retry, reraise=True)(call)


def download(repo: str, commit: str, name: str, folder: Path | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    if name.endswith((".safetensors", ".bin", ".gguf")) and not cached(repo, commit, name):
        LOG.info("Downloading %s of %s", name, repo)
    with explain_errors(repo, commit, file=name):
        return Path(with_retries(lambda: hf_hub_download(repo, name, revision=commit, local_dir=folder)))


def cached(repo: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repo, name, revision=commit)
    return Path(path) if isinstance(path, str) else None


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
        """Return the file's size and ETag. The ETag is the sha256 of a large file, or the git id of a small one."""
        metadata = self._resolve()
        return metadata.size or 0, metadata.etag or ""

    def _resolve(self) -> Any:
        """Ask the hub for the file's metadata, and keep the signed address that it redirects to."""
        from huggingface_hub import get_hf_file_metadata

        with explain_errors(self.repo, file=self.name):
            metadata = with_retries(lambda: get_hf_file_metadata(self.url, timeout=30, headers={"Accept": "*/*"}))
        _redirects[self.url] = metadata.location or self.url
        return metadata

    def read(self, start: int, count: int) -> bytearray:
        """Return a byte range, which must lie within the file. The read resumes after a dropped connection."""
        from huggingface_hub.errors import OfflineModeIsEnabled

        data = bytearray()

        def is_dropped(error: BaseException) -> bool:
            final = isinstance(error, (PortkitError, OfflineModeIsEnabled)) or not isinstance(error, Exception)
            return not final and status_of(error) is None

        def receive_more() -> None:
            received = len(data)
            try:
                self._receive(data, start + received, start + count)
            except Exception as error:
                if len(data) == received or not is_dropped(error):
                    raise
            if len(data) == received:
                raise ConnectionError("its answer was empty")

        with explain_errors(self.repo, file=self.name):
            while len(data) < count:
                with_retries(receive_more, is_dropped)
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
            if _redirects.get(self.url) == address:  # otherwise another thread has already renewed it
                self._resolve()
        return self._receive_from(_redirects[self.url], data, start, stop)

    def _receive_from(self, address: str, data: bytearray, start: int, stop: int) -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        # Send the user's token only to the hub, never to a storage server.
        headers = build_hf_headers(token=None if urlsplit(address)[:2] == urlsplit(self.url)[:2] else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with _open_stream(address, headers) as (received, chunks):
            position = int(match[1]) if (match := re.match(r"bytes (\d+)-", received.get("Content-Range", ""))) else 0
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
def _open_stream(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Yield a GET response's headers and body chunks. huggingface_hub uses requests before 1.0, and httpx since."""
    utils: Any = importlib.import_module("huggingface_hub.utils")
    session, options = utils.get_session(), {"headers": headers, "timeout": 60}
    is_httpx = callable(session.stream)
    with session.stream("GET", url, **options) if is_httpx else session.get(url, stream=True, **options) as response:
        utils.hf_raise_for_status(response)
        yield response.headers, response.iter_bytes() if is_httpx else response.iter_content(2**16)


def stated_sha256(repo: str, commit: str, name: str) -> str:
    """Return the sha256 that the hub reports. It reports none for a small file, which is downloaded and hashed."""
    etag = HubFile.at(repo, commit, name).stated()[1]
    return etag if re.fullmatch(r"[0-9a-f]{64}", etag) else file_sha256(download(repo, commit, name))
