"""Runs CMake on llama.cpp's source and on portkit's probes, and shows its progress."""

import re
from collections.abc import Sequence
from pathlib import Path

from portkit.errors import ConversionError, InputError
from portkit.events import Reporter
from portkit.system import toolchain
from portkit.system.cache import is_writable, record_sizes
from portkit.system.files import remove_tree
from portkit.system.machine import cores
from portkit.system.processes import executable, stream
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

PROBES, SETTINGS = Path(__file__).with_name("probes"), Path(__file__).with_name("cmake")
CAUSE = re.compile(r"(?i)\berror\b( \w+)?:|CMake Error|undefined reference")
FLAGS = (
    "-DBUILD_SHARED_LIBS=ON",
    *(f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "ALL_WARNINGS")),
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("SERVER", "TESTS", "EXAMPLES", "APP")),
)


def _require_compiler(folder: Path) -> None:
    if not toolchain.can_compile():
        raise InputError(
            f"Building llama.cpp's runtime needs a C++ compiler. {toolchain.HOW_TO_GET_ONE}, or install portkit from "
            "a wheel that holds the runtime. With --no-verify, f32, f16, bf16 and q8_0 need none, and are unproven."
        )
    if not is_writable(folder):
        raise InputError(
            f"A part of llama.cpp has to be compiled, and {folder} is read-only. Set PORTKIT_CACHE to another folder."
        )


def _cmake(
    source: Path, work: Path, flags: Sequence[str], targets: Sequence[str], what: str, reporter: Reporter
) -> None:
    def show(line: str) -> None:
        reporter.log(line)
        if match := re.match(r"\[ *(\d+)(?:%|/(\d+))\]", line):
            reporter.progress(label, int(match[1]), int(match[2] or 100), "steps")

    reporter.step(label := f"Compiling {what} (once)")
    shared = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_PROJECT_INCLUDE={(SETTINGS / 'settings.cmake').as_posix()}"]
    for arguments in (
        ["-S", str(source), "-B", str(work), *toolchain.cmake_settings(work), *shared, *flags],
        ["--build", str(work), "--config", "Release", "-j", str(cores()), "--target", *targets],
    ):
        code, log = stream([toolchain.program("cmake"), *arguments], show)
        if code:
            cause = next((line for line in log.splitlines() if CAUSE.search(line)), "see --verbose")
            raise ConversionError(f"Compiling llama.cpp failed: {cause.strip()}", log)


def compile_tree(
    commit: str, folder: Path, flags: Sequence[str], targets: Sequence[str], what: str, reporter: Reporter
) -> None:
    """Build or resume these targets of a commit, and replace `folder` with the libraries and programs."""
    _require_compiler(folder.parent)
    tree, work = ensure_tree(commit, reporter), folder.with_suffix(".building")
    try:
        _cmake(tree, work, [*FLAGS, *flags, f"-DPORTKIT_UNITY={int(commit == pin())}"], targets, what, reporter)
    except ConversionError:  # an earlier build was damaged or used another tree, or the sources don't compile in groups
        remove_tree(work)
        _cmake(tree, work, [*FLAGS, *flags], targets, what, reporter)
    record_sizes(*filter(Path.is_file, (work / "bin").iterdir()))
    remove_tree(folder)
    (work / "bin").rename(folder)
    remove_tree(work)


def compile_program(name: str, path: Path, reporter: Reporter) -> None:
    """Build a program of probes/CMakeLists.txt at `path`, against the pinned libraries beside it."""
    _require_compiler(path.parent)
    places = {"PROGRAM": name, "TREE": ensure_tree(pin(), reporter).as_posix(), "RUNTIME": path.parent.as_posix()}
    with workspace(path.parents[1]) as work:
        _cmake(PROBES, work, [f"-D{key}={value}" for key, value in places.items()], ["program"], name, reporter)
        record_sizes(next(filter(Path.is_file, work.rglob(executable("program")))).replace(path))
        record_sizes(*(each.replace(path.with_name(each.name)) for each in work.glob(f"also/{executable('*')}")))
