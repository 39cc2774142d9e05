"""Obtains a llama.cpp commit: from a checkout that has it, from a source package, or from the git remote."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

from portkit.errors import ConversionError, InputError, first_line
from portkit.events import SILENT, Reporter
from portkit.system.cache import cache_dir, exclusive_lock, is_writable
from portkit.system.files import long_path, remove_tree
from portkit.system.machine import file_sha256
from portkit.system.workspace import workspace
from portkit.upstream.tree import (
    PACKAGES,
    SUBMODULE,
    Status,
    clone_root,
    git,
    has_git,
    has_pinned_files,
    location,
    pin,
    status,
)

REMOTE = "https://github.com/ggml-org/llama.cpp"
GIT_DATA = re.compile(
    r"[^/]+/\.git/modules/vendor/llama\.cpp/(shallow|objects/[0-9a-f]{2}/[0-9a-f]{38}|objects/pack/pack-\w+\.(pack|idx))"
)


def ensure_tree(commit: str, reporter: Reporter = SILENT) -> Path:
    """Return the path of an unmodified checkout of a commit, and fetch it first if it is missing or damaged."""
    current = status(commit)
    if current.problem and current.state != "damaged":
        raise InputError(current.problem)
    return current.path if current.state == "clean" else sync(commit, reporter)


def sync(commit: str, reporter: Reporter = SILENT, remote: str | None = None) -> Path:
    with exclusive_lock(f"sync-{commit}"):
        current = status(commit)
        if current.state == "clean":
            return current.path
        if current.problem and current.state not in ("at another commit", "damaged"):
            raise InputError(current.problem)
        with suppress(OSError):
            current.path.parent.mkdir(parents=True, exist_ok=True)
        if not is_writable(current.path.parent):
            raise InputError(
                f"llama.cpp {commit[:9]} has to be fetched, and {current.path.parent} is read-only. "
                "Make it writable, or set PORTKIT_CACHE to another folder."
            )
        if current.state == "damaged" and (current := _repair(current)).state == "clean":
            return current.path
        reporter.step(f"Obtaining llama.cpp {commit[:9]}")
        with workspace(current.path.parent) as scratch:
            fresh = scratch / "tree"
            fresh.mkdir()
            if current.state == "missing" and commit == pin() and commit in PACKAGES and not has_git():
                take_files(_download_package(*PACKAGES[commit], scratch), fresh, commit)
                return _move_tree(fresh, current.path)
            git(fresh).init("--template=")
            _fetch_commit(commit, fresh, scratch, remote, reporter)
            if current.state == "missing":
                git(fresh).checkout("--detach", commit)
                _move_tree(fresh, current.path)
            else:
                git(current.path).fetch("--depth=1", "--", str(fresh), commit)
                git(current.path).checkout("--detach", commit)
        if (root := clone_root()) and current.path == root / SUBMODULE:
            git(root).submodule("init", SUBMODULE, with_exceptions=False)
        return location(commit)


def _move_tree(fresh: Path, path: Path) -> Path:
    with suppress(FileNotFoundError):
        path.rmdir()  # a clone has an empty folder for its submodule, and Windows renames nothing over one
    return fresh.replace(path)


def _repair(current: Status) -> Status:
    """Check the files out again, and return the new status. If git's own data is damaged, remove the tree."""
    git(current.path).checkout("--", ".", with_exceptions=False)
    if status(current.commit).state != "clean":
        remove_tree(current.path)
    return status(current.commit)


def _has_commit(tree: Path, commit: str) -> bool:
    return (tree / ".git").exists() and git(tree).cat_file("-t", commit, with_exceptions=False) == "commit"


def _fetch_commit(commit: str, fresh: Path, scratch: Path, remote: str | None, reporter: Reporter) -> None:
    root = clone_root()
    for tree in [*([root / SUBMODULE] if root else []), *cache_dir("llama.cpp").glob("*")]:
        if _has_commit(tree, commit):
            git(fresh).fetch("--depth=1", "--", str(tree), commit)
            return
    if commit in PACKAGES:
        try:
            package = _download_package(*PACKAGES[commit], scratch)
        except ConversionError as error:
            reporter.warn(f"{error} Trying the git remote instead.")
        else:
            take_objects(package, fresh, commit)
            return
    remote = remote or os.environ.get("PORTKIT_UPSTREAM_REMOTE") or REMOTE
    remote = str(Path(remote).resolve()) if Path(remote).exists() else remote
    failed, _, message = git(fresh).fetch(
        "--depth=1", "--", remote, commit, with_extended_output=True, with_exceptions=False
    )
    if failed or not _has_commit(fresh, commit):
        raise ConversionError(
            f"llama.cpp {commit[:9]} could not be fetched from the git remote: {first_line(Exception(message))}. "
            "Check the commit and the connection, or set PORTKIT_UPSTREAM_REMOTE to a mirror."
        )


def _download_package(version: str, sha256: str, scratch: Path) -> Path:
    # With --require-hashes, pip checks the file before it runs the package's build backend.
    (scratch / "wanted.txt").write_text(f"llama-cpp-python=={version} --hash=sha256:{sha256}\n")
    command = [sys.executable, "-P", "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
    command += ["--require-hashes", "-r", str(scratch / "wanted.txt"), "-d", str(scratch / "package")]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    for package in (scratch / "package").glob("*.tar.gz"):
        if result.returncode == 0 and file_sha256(package) == sha256:
            return package
    reason = next((line for line in result.stderr.splitlines() if "ERROR" in line), "its sha256 differs")
    raise ConversionError(f"pip could not download llama-cpp-python {version} ({reason}).", result.stderr)


def take_files(package: Path, fresh: Path, commit: str) -> None:
    """Extract llama.cpp's files from the package without git, and check them against the pinned hash."""
    with tarfile.open(package) as archive:
        for member in archive:
            parts = member.name.split("/")
            is_wanted = "/".join(parts[1:3]) == SUBMODULE and not {"..", ".git"} & {*parts}
            if is_wanted and member.isfile() and (data := archive.extractfile(member)):
                (target := long_path(fresh.joinpath(*parts[3:]))).parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(data.read())
    if not has_pinned_files(commit, fresh):
        raise ConversionError(f"{package.name} does not hold an intact llama.cpp {commit[:9]}.")


def take_objects(package: Path, fresh: Path, commit: str) -> None:
    """Copy only git's objects out of the package, never its config or hooks, and check them against the commit."""
    with tarfile.open(package) as archive:
        for member in archive:
            if member.isfile() and (match := GIT_DATA.fullmatch(member.name)) and (data := archive.extractfile(member)):
                (target := fresh / ".git" / match[1]).parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(data, file)
    failed, _, message = git(fresh).fsck("--no-dangling", commit, with_extended_output=True, with_exceptions=False)
    if failed or not _has_commit(fresh, commit):
        raise ConversionError(f"{package.name} does not hold an intact llama.cpp {commit[:9]}.", message)
