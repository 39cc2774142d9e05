"""Finds compilers and cmake, and loads shared libraries, on each operating system."""

import ctypes
import importlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

WINDOWS, MACOS = sys.platform == "win32", sys.platform == "darwin"
COMPILERS = {"CC": ("cc", "gcc", "clang"), "CXX": ("c++", "g++", "clang++", "cl")}
VISUAL_STUDIO = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
HOW_TO_GET_ONE = {
    "win32": "Install Visual Studio's Build Tools, with `Desktop development with C++`",
    "darwin": "Run `xcode-select --install`",
}.get(sys.platform, "Install g++ (on Debian: `apt install g++`; on Fedora: `dnf install gcc-c++`)")
LIBRARY = re.compile(r".*\.(dll|dylib|so(\.\d+)*)")
ALIGNS_WIDE_VECTORS = not WINDOWS  # whether the compiler aligns them on the stack; MinGW's gcc doesn't


def compiler(variable: str) -> list[str] | None:
    """Return the compiler command in `variable` (CC or CXX), or if that is unset, the first common one on the PATH."""
    if override := os.environ.get(variable):
        words = [override] if Path(override).is_file() else shlex.split(override, posix=not WINDOWS)
        return words if shutil.which(words[0]) else None
    return next(([name] for name in COMPILERS[variable] if shutil.which(name)), None)


def can_compile() -> bool:
    return bool(compiler("CXX") or (WINDOWS and VISUAL_STUDIO.is_file()))


def has_cuda() -> bool:
    """Return whether both the CUDA toolkit and a driver are installed."""
    return bool(shutil.which(os.environ.get("CUDACXX") or "nvcc") and shutil.which("nvidia-smi"))


def program(name: str) -> str:
    """Return the path of cmake or ninja in its Python package. pipx and uv don't put those on the PATH."""
    package = importlib.import_module(name)
    return shutil.which(name, path=getattr(package, "CMAKE_BIN_DIR", None) or package.BIN_DIR or None) or name


def cmake_settings(work: Path) -> list[str]:
    """Return cmake flags that put programs and libraries in one folder, which still works after it is moved."""
    # Visual Studio's compiler is on the PATH only in its own prompt. Elsewhere, cmake's default generator finds it.
    flags = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={program('ninja')}"] if compiler("CXX") else []
    if WINDOWS:
        kinds = ("RUNTIME", "ARCHIVE", "LIBRARY")
        return [*flags, *(f"-DCMAKE_{kind}_OUTPUT_DIRECTORY_RELEASE={work / 'bin'}" for kind in kinds)]
    if MACOS:
        return [*flags, "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON", "-DCMAKE_INSTALL_RPATH=@loader_path"]
    return [*flags, "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]


def load(library: Path) -> ctypes.CDLL:
    """Load a shared library. On Windows, search the PATH for the compiler's runtime libraries too."""
    return ctypes.CDLL(str(library), winmode=8)  # LOAD_WITH_ALTERED_SEARCH_PATH
