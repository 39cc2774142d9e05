"""Provides the parts of llama.cpp's runtime: from the wheel, or else compiled into the cache when first needed."""

import time
from pathlib import Path

from portkit.events import SILENT, Reporter
from portkit.runtime.compiling import PROBES, SETTINGS, compile_program, compile_tree
from portkit.system import toolchain
from portkit.system.cache import BUNDLE, cache_dir, exclusive_lock, is_intact, is_writable, temporary_cache
from portkit.system.fingerprint import hash_inputs
from portkit.system.processes import executable
from portkit.upstream.tree import pin


def _versioned_name(name: str, *sources: str) -> str:
    """Return a probe's name with a hash of its source, so that no version of portkit runs another's."""
    return executable(f"{name}-{hash_inputs([PROBES / each for each in sources])[:8]}")


PROBE = _versioned_name("portkit-probe", "probe.cpp", "paging.h")
VISION_PROBE = _versioned_name("portkit-vision-probe", "vision.cpp")
PLANNER = _versioned_name("portkit-planner", "planner.cpp")
TOOLS = ("llama-perplexity", "llama-quantize", "llama-tokenize")
IMATRIX_TOOL, RPC_SERVER = "llama-imatrix", "ggml-rpc-server"
CLI, COMPLETION, EMBEDDING, SERVER = "llama-cli", "llama-completion", "llama-embedding", "llama-server"
PROGRAMS = (PROBE, PLANNER, VISION_PROBE, *TOOLS, IMATRIX_TOOL, RPC_SERVER, CLI, COMPLETION, EMBEDDING, SERVER)
LIBRARIES = ("-DLLAMA_BUILD_TOOLS=OFF", "-DGGML_RPC=ON")  # on a Mac, llama.cpp adds Metal by itself
# With the CPU's code chosen at run time, and without OpenMP's library, which a machine may lack.
PORTABLE = ("-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", "-DGGML_CPU_ALL_VARIANTS=ON", "-DGGML_OPENMP=OFF")
NO_BACKEND = tuple(
    f"-D{part}=OFF" for part in ("LLAMA_BUILD_COMMON", "LLAMA_BUILD_TOOLS", "GGML_CPU", "GGML_METAL", "GGML_BLAS")
)


def _cached(kind: str, commit: str) -> Path:
    """Return the folder of one kind of build. Its name changes with the settings, which decide what it computes."""
    settings = hash_inputs(SETTINGS / "settings.cmake", LIBRARIES, PORTABLE)
    return cache_dir(kind) / f"{commit}-{settings[:8]}"


def runtime_folder(commit: str) -> Path:
    return BUNDLE / "runtime" if commit == pin() and BUNDLE.is_dir() else _cached("runtime", commit)


def built_runtime(commit: str) -> Path | None:
    """Return the folder of a commit's runtime, if it can run a proof without compiling anything."""
    folder = runtime_folder(commit)
    return folder if _is_build_intact(folder, *([PROBE] if commit == pin() else TOOLS)) else None


def _is_build_intact(folder: Path, *programs: str) -> bool:
    libraries = [path for path in folder.glob("*") if toolchain.LIBRARY.fullmatch(path.name) and not path.is_symlink()]
    return folder.is_dir() and all(map(is_intact, [*libraries, *(folder / executable(name) for name in programs)]))


def build(commit: str, reporter: Reporter = SILENT) -> Path:
    """Return the folder of a commit's runtime. If it has to be compiled, only what a proof needs is."""
    folder, label = runtime_folder(commit), f"llama.cpp {commit[:9]}"
    with exclusive_lock(f"build-{folder.name}"):
        if commit != pin() and not built_runtime(commit):  # the probes are written for the pin's headers
            compile_tree(commit, folder, [], TOOLS, label, reporter)
        elif not _is_build_intact(folder):
            compile_tree(commit, folder, LIBRARIES, ["llama-common"], label, reporter)
    if commit == pin():
        add_program(folder, PROBE, reporter)
    return folder


def add_program(folder: Path, name: str, reporter: Reporter = SILENT) -> Path:
    """Return the path of one of PROGRAMS in a folder of the pinned libraries, and compile it if it is missing."""
    path = folder / executable(name)
    with exclusive_lock(f"build-{path.name}"):
        if not is_intact(path):
            compile_program(name.rpartition("-")[0] if name.startswith("portkit-") else name, path, reporter)
    return path


def build_planner(reporter: Reporter = SILENT) -> Path:
    """Return the folder with the planner and libggml-base. If no runtime is built, compile only the libraries."""
    with exclusive_lock(f"build-planner-{pin()}"):
        own, started = _cached("planner", pin()), time.monotonic()
        folder = own if _is_build_intact(own, PLANNER) else built_runtime(pin()) or own
        if not _is_build_intact(folder, PLANNER) and not is_writable(folder if folder.exists() else folder.parent):
            folder = temporary_cache() / "planner"
        if not _is_build_intact(folder, PLANNER):
            if not _is_build_intact(folder):
                label = "the part of llama.cpp that quantizing needs"
                compile_tree(pin(), folder, NO_BACKEND, ["llama"], label, reporter)
            add_program(folder, PLANNER, reporter)
            reporter.step(f"Compiled in {time.monotonic() - started:.0f} s")
    return folder


def build_backend(name: str, commit: str, reporter: Reporter = SILENT) -> Path:
    """Return a ggml backend, such as cuda, as a plug-in that the commit's runtime loads from GGML_BACKEND_PATH."""
    folder = _cached(name, commit)
    with exclusive_lock(f"build-{name}-{commit}"):
        if not _is_build_intact(folder):
            flags = [*NO_BACKEND, "-DGGML_BACKEND_DL=ON", f"-DGGML_{name.upper()}=ON"]
            compile_tree(commit, folder, flags, [f"ggml-{name}"], f"llama.cpp's {name.upper()} backend", reporter)
    return ggml_library(folder, name)


def backend_for(device: str | None, commit: str, reporter: Reporter = SILENT) -> Path | None:
    """Return the plug-in that a device needs, if its toolkit is here."""
    is_cuda = device and device.upper().startswith("CUDA") and toolchain.has_cuda()
    return build_backend("cuda", commit, reporter) if is_cuda else None


def build_portable(reporter: Reporter = SILENT) -> Path:
    """Return a folder with the libraries and every program, which run on any processor of this machine's family."""
    folder = _cached("portable", pin())
    with exclusive_lock(f"build-portable-{pin()}"):
        if not _is_build_intact(folder):
            compile_tree(pin(), folder, [*LIBRARIES, *PORTABLE], ["llama-common"], "llama.cpp for every CPU", reporter)
    for name in PROGRAMS:
        add_program(folder, name, reporter)
    return folder


def ggml_library(folder: Path, part: str = "base") -> Path:
    return min(path for path in folder.glob(f"*ggml-{part}.*") if toolchain.LIBRARY.fullmatch(path.name))
