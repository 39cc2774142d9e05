"""Compiles llama.cpp's runtime, out of tree and once per commit."""

import re
import time
from functools import partial
from pathlib import Path

from portkit.errors import ConversionError, InputError
from portkit.events import SILENT, Reporter
from portkit.system import toolchain
from portkit.system.cache import cache_dir, exclusive_lock, is_intact, is_writable, record_sizes, temporary_cache
from portkit.system.files import remove_tree
from portkit.system.fingerprint import hash_inputs
from portkit.system.machine import cores
from portkit.system.processes import executable, stream
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

TOOLS = ("llama-perplexity", "llama-quantize", "llama-tokenize")
CUDA = "-cuda"  # the suffix of a CUDA build's folder
CAUSE = re.compile(r"(?i)\berror\b( \w+)?:|CMake Error|undefined reference")
PROBE_SOURCE = Path(__file__).with_name("probes")


def _versioned_name(name: str, source: Path) -> str:
    """Return a probe's name with a hash of its source, so that no version of portkit runs another's."""
    return f"{name}-{hash_inputs(sorted(source.glob('*.*')))[:8]}"


PROBE = executable(_versioned_name("portkit-probe", PROBE_SOURCE))
VISION_SOURCE = PROBE_SOURCE / "vision"
VISION_PROBE = _versioned_name("portkit-vision-probe", VISION_SOURCE)
IMATRIX_TOOL = "llama-imatrix"
PLANNER_SOURCE = PROBE_SOURCE / "planner"
PLANNER = executable(_versioned_name("portkit-planner", PLANNER_SOURCE))
FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_OPENSSL=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("SERVER", "TESTS", "EXAMPLES", "APP")),
    "-DBUILD_SHARED_LIBS=ON",
    # Fused multiply-adds would make K-quants depend on the processor.
    "-DCMAKE_C_FLAGS=-ffp-contract=off",
    "-DCMAKE_CXX_FLAGS=-ffp-contract=off",
)
RUNTIME_FLAGS = (
    "-DGGML_RPC=ON",
    f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).with_name('quick.cmake').as_posix()}",
)
LIBRARY_FLAGS = (
    *(f"-D{part}=OFF" for part in ("LLAMA_BUILD_COMMON", "LLAMA_BUILD_TOOLS", "GGML_CPU", "GGML_METAL", "GGML_BLAS")),
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",  # planning runs no model, and ggml's quantizers are in C
)


def built_runtime(commit: str) -> Path | None:
    folder = cache_dir("runtime") / commit
    return folder if _is_build_intact(folder, *TOOLS) else None


def _is_build_intact(folder: Path, *programs: str) -> bool:
    libraries = [path for path in folder.glob("*") if toolchain.LIBRARY.fullmatch(path.name) and not path.is_symlink()]
    return folder.is_dir() and all(map(is_intact, [*libraries, *(folder / executable(name) for name in programs)]))


def _require_writable(folder: Path) -> None:
    if not is_writable(folder):
        raise InputError(
            f"A part of llama.cpp has to be compiled, and {folder} is read-only. Set PORTKIT_CACHE to another folder."
        )


def _require_tools() -> None:
    if not toolchain.can_compile():
        raise InputError(
            f"Building llama.cpp's runtime needs a C++ compiler. {toolchain.HOW_TO_GET_ONE}, "
            "or give --runtime DIR with llama.cpp's binaries."
        )


def _cmake(source: Path, work: Path, settings: list[str], targets: list[str], label: str, reporter: Reporter) -> None:
    def show(line: str) -> None:
        reporter.log(line)
        if match := re.match(r"\[ *(\d+)(?:%|/(\d+))\]", line):
            reporter.progress(label, int(match[1]), int(match[2] or 100), "steps")

    reporter.step(label)
    for arguments in (
        ["-S", str(source), "-B", str(work), *toolchain.cmake_settings(work), *settings],
        ["--build", str(work), "--config", "Release", "-j", str(cores()), "--target", *targets],
    ):
        code, log = stream([toolchain.program("cmake"), *arguments], show)
        if code:
            cause = next((line for line in log.splitlines() if CAUSE.search(line)), "see --verbose")
            raise ConversionError(f"Compiling llama.cpp failed: {cause.strip()}", log)


def _build_into(
    folder: Path, commit: str, flags: tuple[str, ...], targets: list[str], label: str, reporter: Reporter
) -> None:
    _require_tools()
    _require_writable(folder.parent)
    tree, work = ensure_tree(commit, reporter), folder.with_suffix(".building")
    compile_ = partial(_cmake, tree, work, [*FLAGS, *flags], targets, f"Compiling {label} (once)", reporter)
    resumed = work.exists()
    try:
        compile_()
    except ConversionError:
        if not resumed:
            raise
        remove_tree(work)  # the earlier build was damaged, or used a source tree at another path
        compile_()
    record_sizes(*filter(Path.is_file, (work / "bin").iterdir()))
    remove_tree(folder)
    (work / "bin").rename(folder)
    remove_tree(work)


def _build_tools(commit: str, folder: Path, reporter: Reporter) -> None:
    _require_tools()
    cmake_lists = (ensure_tree(commit, reporter) / "tools/rpc/CMakeLists.txt").read_text(encoding="utf-8")
    rpc = "ggml-rpc-server" if "ggml-rpc-server" in cmake_lists else "rpc-server"
    cuda = folder.name.endswith(CUDA)  # on a Mac, llama.cpp builds Metal by itself
    flags, label = (*RUNTIME_FLAGS, *["-DGGML_CUDA=ON"] * cuda), f"llama.cpp {commit[:9]}" + " with CUDA" * cuda
    _build_into(folder, commit, flags, [*TOOLS, rpc], label, reporter)


def _build_probe(commit: str, source: Path, program: Path, label: str, reporter: Reporter) -> None:
    _require_tools()
    _require_writable(program.parent)
    with workspace(program.parents[1]) as work:
        settings = [f"-DTREE={ensure_tree(commit, reporter).as_posix()}", f"-DRUNTIME={program.parent.as_posix()}"]
        _cmake(source, work, settings, ["probe"], f"Compiling {label} (once)", reporter)
        record_sizes(next(work.rglob(executable("probe"))).replace(program))


def build(commit: str, reporter: Reporter = SILENT, device: str | None = None) -> Path:
    """Build or resume the commit's binaries, and return their folder. They support `device` if its toolkit is here."""
    cuda = bool(device and device.upper().startswith("CUDA")) and toolchain.has_cuda()
    folder = cache_dir("runtime") / (commit + CUDA * cuda)
    with exclusive_lock(f"build-{folder.name}"):
        if not built_runtime(folder.name):
            _build_tools(commit, folder, reporter)
        if commit == pin() and not is_intact(folder / PROBE):  # it is written for the pin's headers
            _build_probe(commit, PROBE_SOURCE, folder / PROBE, "portkit's probe", reporter)
    return folder


def build_planner(reporter: Reporter = SILENT) -> Path:
    """Return the folder with the planner and libggml-base. If no runtime is built, compile only the libraries."""
    with exclusive_lock(f"build-planner-{pin()}"):
        planner_folder, started = cache_dir("planner") / pin(), time.monotonic()
        folder = planner_folder if _is_build_intact(planner_folder) else built_runtime(pin()) or planner_folder
        if not _is_build_intact(folder, PLANNER) and not is_writable(folder if folder.exists() else folder.parent):
            folder = temporary_cache() / "planner"
        if not _is_build_intact(folder, PLANNER):
            if not _is_build_intact(folder):
                label = "the part of llama.cpp that quantizing needs"
                _build_into(folder, pin(), LIBRARY_FLAGS, ["llama"], label, reporter)
            _build_probe(pin(), PLANNER_SOURCE, folder / PLANNER, "portkit's planner", reporter)
            reporter.step(f"Compiled in {time.monotonic() - started:.0f} s")
    return folder


def ggml_library(folder: Path) -> Path:
    return min(path for path in folder.glob("*ggml-base.*") if toolchain.LIBRARY.fullmatch(path.name))


def _add_to_runtime(folder: Path, source: Path, name: str, label: str, reporter: Reporter) -> None:
    program = folder / executable(name)
    with exclusive_lock(f"build-{source.name}-{pin()}"):
        if not is_intact(program):
            _build_probe(pin(), source, program, label, reporter)


def build_vision(folder: Path, reporter: Reporter = SILENT) -> None:
    """Add the vision probe and libmtmd to a runtime. Only verifying a projector needs them."""
    _add_to_runtime(folder, VISION_SOURCE, VISION_PROBE, "llama.cpp's libmtmd", reporter)


def build_imatrix(folder: Path, reporter: Reporter = SILENT) -> None:
    _add_to_runtime(folder, PROBE_SOURCE / "imatrix", IMATRIX_TOOL, IMATRIX_TOOL, reporter)
