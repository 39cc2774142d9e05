"""Builds the runtime for Windows into PORTKIT_CACHE, with portkit's own settings and MinGW's cross-compiler."""

import os
import tempfile
from pathlib import Path

from portkit.system import processes, toolchain

TOOLCHAIN = """
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix -D_WIN32_WINNT=0x0601)  # Debian's headers lack a newer call of ggml's
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_RC_COMPILER x86_64-w64-mingw32-windres)
"""

if __name__ == "__main__":
    processes.WINDOWS = toolchain.WINDOWS = True
    from portkit.runtime import build
    from portkit.upstream import tree

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "mingw.cmake").write_text(TOOLCHAIN)
        os.environ["CMAKE_TOOLCHAIN_FILE"] = f"{folder}/mingw.cmake"
        build.build(tree.pin())
        build.build_planner()
