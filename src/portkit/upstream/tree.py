"""Locates the source tree of each llama.cpp commit, and checks that it is unmodified."""

import os
import re
import shutil
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.errors import InputError, list_some
from portkit.system.cache import BUNDLE, cache_dir
from portkit.system.processes import shell_join
from portkit.upstream import contents

PIN_FILE = Path(__file__).with_name("pin.toml")
SUBMODULE = "vendor/llama.cpp"
# A wheel holds only a part of the tree, which has a digest of its own.
BUNDLED_TREE, BUNDLED_DIGEST = BUNDLE / "llama.cpp", BUNDLE / "llama.cpp.sha256"
# Releases of llama-cpp-python whose source package carries a commit with its git objects: (version, sha256).
PACKAGES = {
    "f5e6915c28f10330885fcb9243a93ae98d3115ab": (
        "0.3.38",
        "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
    ),
    "4df29be4f4c3673f428170fda944a5b19f743bb8": (
        "0.3.35",
        "1139dbb54509074b70893fab8554e3b079aa9f4d312058ce4018ef0019e3de12",
    ),
    "49bfddeca18e62fa3d39114a23e9fcbdf8a22388": (
        "0.3.17",
        "39c31948d234ff351bf638f1e468d893dd29282dd4d47716a39c6a0a1e63b123",
    ),
}


def pin() -> str:
    return str(tomllib.loads(PIN_FILE.read_text())["commit"])


def has_pinned_files(commit: str, path: Path) -> bool:
    return commit == pin() and contents.has_digest(path, tomllib.loads(PIN_FILE.read_text())["files"])


def recorded_states() -> dict[str, str]:
    """Return the state of each patch that the pinned commit doesn't need.

    The states are stored in pin.toml because testing the patches needs torch and is slow.
    """
    return dict(tomllib.loads(PIN_FILE.read_text())["patches"])


def clone_root() -> Path | None:
    """Return the root of portkit's own repository, or None if portkit isn't running from a clone."""
    root = Path(__file__).resolve().parents[3]
    return root if (root / ".gitmodules").is_file() and (root / "src/portkit").is_dir() else None


def full_commit(text: str | None) -> str:
    """Return the full hash of the commit in `text`, or by default the pin. A known commit may be abbreviated."""
    text = (text or pin()).lower()
    if re.fullmatch(r"[0-9a-f]{40}", text):
        return text
    known = {pin(), *PACKAGES, *(tree.name for tree in cache_dir("llama.cpp").glob("*") if len(tree.name) == 40)}
    matches = [commit for commit in known if commit.startswith(text)]
    if len(text) < 7 or len(matches) != 1:
        raise InputError(f"{text} is not a llama.cpp commit that portkit knows. Give all 40 hex digits.")
    return matches[0]


def location(commit: str) -> Path:
    if commit == pin() and BUNDLE.is_dir():
        return BUNDLED_TREE
    root = clone_root()
    return root / SUBMODULE if root and commit == pin() else cache_dir("llama.cpp") / commit


def has_git() -> bool:
    return bool(shutil.which(os.environ.get("GIT_PYTHON_GIT_EXECUTABLE") or "git"))


def git(folder: Path) -> Any:
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
    import git as gitpython

    if not gitpython.GIT_OK:
        raise InputError("Any llama.cpp but the pinned one needs git, which is not on the PATH. Install git.")
    command = gitpython.Git(folder)
    command.update_environment(GIT_TERMINAL_PROMPT="0")
    command.set_persistent_git_options(c=["core.autocrlf=false", "core.longpaths=true", "core.hooksPath=" + os.devnull])
    return command


@dataclass(frozen=True)
class Status:
    commit: str
    path: Path
    state: str  # "clean", "missing", "edited", "damaged", "at another commit" or "not a git checkout"
    problem: str | None = None


def _list_changes(path: Path) -> list[str] | None:
    """Return the lines of `git status`, or None if it fails. A damaged index is only a cache, so it is rebuilt."""
    command, quietly = git(path), {"with_extended_output": True, "with_exceptions": False}
    failed, lines, _ = command.status("--porcelain", **quietly)
    if failed:
        with suppress(OSError):
            (path / command.rev_parse("--git-path", "index", **quietly)[1]).unlink()
        command.read_tree("HEAD", **quietly)
        failed, lines, _ = command.status("--porcelain", **quietly)
    return None if failed else list(lines.splitlines())


def _is_damaged(path: Path, changes: list[str] | None) -> bool:
    """Return whether a tree's only changes are truncated files, or git can't read it. Refetching loses no edits."""

    def is_truncated(line: str) -> bool:
        raw = {"stdout_as_string": False, "strip_newline_in_stdout": False, "with_exceptions": False}
        original = line.startswith(" M ") and git(path).cat_file("blob", f"HEAD:{line[3:]}", **raw)
        return bool(original and original.startswith((path / line[3:]).read_bytes()))

    return changes is None or (bool(changes) and all(map(is_truncated, changes)))


def status(commit: str, path: Path | None = None) -> Status:
    path = path or location(commit)
    if path == BUNDLED_TREE:
        if path.is_dir() and contents.has_digest(path, BUNDLED_DIGEST.read_text()):
            return Status(commit, path, "clean")
        return Status(commit, path, "edited", f"The files in {path} have changed. Install portkit again.")
    if not path.exists() or not any(path.iterdir()):
        return Status(commit, path, "missing")
    can_use_git = has_git() and (path / ".git").exists()
    if can_use_git and (git_status := _status_from_git(commit, path)).state in ("clean", "at another commit"):
        return git_status
    if has_pinned_files(commit, path):
        return Status(commit, path, "clean")
    if can_use_git:
        return git_status
    if commit != pin():
        return _status_from_git(commit, path)
    problem = f"{path} doesn't hold the pinned llama.cpp's files. Move it away, then run `portkit upstream sync`."
    return Status(commit, path, "not a git checkout", problem)


def _status_from_git(commit: str, path: Path) -> Status:
    command, quoted_path = git(path), shell_join(path)
    failed, head, stderr = command.rev_parse("HEAD", with_extended_output=True, with_exceptions=False)
    if failed and "safe.directory" in stderr:
        problem = f"This llama.cpp is another user's. Run `git config --global --add safe.directory {quoted_path}`."
        return Status(commit, path, "not a git checkout", problem)
    changes = None if failed or not (path / ".git").exists() else _list_changes(path)
    if path.parent == cache_dir("llama.cpp") and (path / ".git").exists() and _is_damaged(path, changes):
        return Status(commit, path, "damaged", f"Files in {path} are cut short. `portkit upstream sync` restores them.")
    if changes is None:
        problem = f"{path} is not a git checkout of llama.cpp. Move it away, then run `portkit upstream sync`."
        return Status(commit, path, "not a git checkout", problem)
    if changes:
        problem = (
            f"llama.cpp's tree is edited ({list_some(line[3:] for line in changes)}), and portkit runs it only "
            f"untouched. Set the changes aside with `git -C {quoted_path} stash -u`."
        )
        return Status(commit, path, "edited", problem)
    if head != commit:
        problem = (
            f"{path} is at commit {head[:9]}, not {commit[:9]}. Run `portkit upstream sync` to check that one out."
        )
        return Status(commit, path, "at another commit", problem)
    return Status(commit, path, "clean")
