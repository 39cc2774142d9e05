"""Imports llama.cpp's converter into a worker."""

import importlib
import inspect
import sys
from pathlib import Path

from portkit.patching import Upstream
from portkit.patching.registry import all_patches
from portkit.patching.state import State, fingerprint, state_of
from portkit.system.bytecode import bytecode_in_cache

SCRIPT = "convert_hf_to_gguf"
loaded: list[Upstream] = []


def load(root: Path) -> None:
    # Upstream finds its vocabulary files through sys.path[0]. Its gguf-py is newer than PyPI's of the same version.
    sys.path[:0] = [str(root), str(root / "gguf-py")]
    for library in ("torch", "transformers.models.auto.tokenization_auto", "sentencepiece", "yaml"):
        importlib.import_module(library)
    with bytecode_in_cache():
        importlib.import_module(SCRIPT)
        if (root / "conversion").is_dir():
            importlib.import_module("conversion").load_all_models()
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in (SCRIPT, "conversion")]
    classes = {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if inspect.isclass(value) and value.__module__ == module.__name__
    }
    loaded.append(Upstream(root, classes))


def script(adapter: bool) -> Path:
    return loaded[0].root / ("convert_lora_to_gguf.py" if adapter else f"{SCRIPT}.py")


def survey(wrapper: Path | None = None) -> tuple[dict[str, State], dict[str, str | None]]:
    """Return each patch's state at this commit, and a fingerprint of each hooked function."""
    patches = all_patches(wrapper)
    states = {name: state_of(patch, loaded[0]) for name, patch in patches.items()}
    return states, {target: fingerprint(loaded[0], target) for patch in patches.values() for target in patch.hooks}


def supported_models() -> list[str]:
    registry = loaded[0]["ModelBase"]._model_classes
    return [f"{kind.name:7}{name}" for kind, names in registry.items() for name in sorted(names)]
