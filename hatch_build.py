"""The build hook of `make wheel`, which adds llama.cpp's converter, its runtime and the kernels to the wheel."""

import shutil
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags

from portkit.cli.console import reporting
from portkit.quantization.compiler import compile_every_kernel
from portkit.runtime.build import PROGRAMS, build_portable
from portkit.system import toolchain
from portkit.system.cache import BUNDLE
from portkit.system.processes import executable
from portkit.upstream import contents
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import BUNDLED_DIGEST, pin

# The converter, the licences, the sources that portkit reads facts from, and what a plug-in backend is built from.
TREE = (
    *("convert_hf_to_gguf.py", "convert_lora_to_gguf.py", "conversion", "gguf-py", "models/templates"),
    *("LICENSE", "licenses"),
    *("src", "tools/quantize", "docs/ops"),
    *("CMakeLists.txt", "cmake", "ggml", "include", "vendor"),
)


class Bundle(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        bundle = Path(self.scratch.name)
        with reporting(verbose=False) as reporter:
            tree, runtime = ensure_tree(pin(), reporter), build_portable(reporter)
        for name in TREE:
            copy(tree / name, bundle / "llama.cpp" / name)
        (bundle / BUNDLED_DIGEST.name).write_text(contents.digest(bundle / "llama.cpp"))
        for path in runtime.iterdir():
            if toolchain.LIBRARY.fullmatch(path.name) or path.name in map(executable, PROGRAMS):
                copy(path, bundle / "runtime" / path.name)
        compile_every_kernel(bundle / "kernels")
        build_data["force_include"] |= {str(path): f"{BUNDLE.name}/{path.name}" for path in bundle.iterdir()}
        build_data["extra_metadata"][str(tree / "LICENSE")] = "LICENSE.llama.cpp"
        build_data.update(pure_python=False, tag=f"py3-none-{next(tags.platform_tags())}")

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    else:
        shutil.copy(source, target)
