"""Builds the folder that the converter reads: links to the chosen weights, and clean copies of the small files.

This hides odd encodings, stray files, the folder's name and custom Python from it. The source is never modified.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.checkpoint.model import Adapter, Checkpoint
from portkit.checkpoint.privacy import is_public_name
from portkit.checkpoint.small_files import GENERATION
from portkit.checkpoint.weights import ADAPTER_WEIGHTS
from portkit.system import files, worker
from portkit.system.worker import Worker

if TYPE_CHECKING:
    from portkit.checkpoint import tensors
else:
    tensors = worker.module("portkit.checkpoint.tensors")

INDEX = "model.safetensors.index.json"
STAND_IN = "model.safetensors"
MAY_NAME_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def stage(checkpoint: Checkpoint, folder: Path, trust_remote_code: bool = False) -> Path:
    texts = dict(checkpoint.texts)
    for name in MAY_NAME_CODE:
        if name in texts:
            document = json.loads(texts[name])
            if "auto_map" in document and not trust_remote_code:
                document["auto_map"] = _without_code(document["auto_map"])
                if not document["auto_map"]:
                    del document["auto_map"]
            if document.get("_name_or_path") and not is_public_name(str(document["_name_or_path"]), checkpoint.source):
                del document["_name_or_path"]
            texts[name] = json.dumps(document)
    staged = {path: _staged_name(name) for name, path in checkpoint.weights.items()}
    if checkpoint.derived:
        staged = {}
        texts[INDEX] = json.dumps({"metadata": {}, "weight_map": dict.fromkeys(checkpoint.tensors, STAND_IN)})
        texts[STAND_IN] = "\2" + "\0" * 7 + "{}"  # a header with no tensors
    elif any(name.endswith(".safetensors") for name in staged.values()):  # a few converters insist on an index
        weight_map = {tensor.key: staged[tensor.file] for tensor in checkpoint.tensors.values()}
        texts[INDEX] = json.dumps({"metadata": {}, "weight_map": weight_map})
    if not files.HAS_SYMLINKS:  # write empty placeholders; `wrappers.serving` redirects reads to the real files
        texts, staged = texts | dict.fromkeys(staged.values(), ""), {}
    return _fill(folder, checkpoint.files | {name: path for path, name in staged.items()}, texts)


def placeholder_targets(checkpoint: Checkpoint, folder: Path) -> dict[Path, Path]:
    """Map each empty placeholder in a staged folder to the weight file that it stands for."""
    places = {folder / _staged_name(name): path for name, path in checkpoint.weights.items()}
    return {place: path for place, path in places.items() if place.is_file() and not place.stat().st_size}


def stage_adapter(adapter: Adapter, folder: Path) -> Path:
    _fill(folder, adapter.files, adapter.texts)
    (folder / GENERATION).unlink(missing_ok=True)  # upstream would copy its sampling settings into the adapter
    if any(info.recipe for info in adapter.tensors.values()):
        Worker().run(tensors.save, adapter.tensors, folder / ADAPTER_WEIGHTS[0])
    return folder


def _without_code(auto_map: object) -> dict[str, object]:
    """Return an auto_map with only AutoModel. Upstream recognises one family by it, and nothing here loads it."""
    return {key: value for key, value in auto_map.items() if key == "AutoModel"} if isinstance(auto_map, dict) else {}


def _staged_name(name: str) -> str:
    stem = "model" if name.endswith(".safetensors") else "pytorch_model"
    name = name.replace("/", "-")
    return name if name.startswith((stem, "consolidated")) else f"{stem}-{name}"


def _fill(folder: Path, links: Mapping[str, Path], texts: Mapping[str, str]) -> Path:
    folder.mkdir(parents=True)
    for name in {*links, *texts}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in texts:
            (folder / name).write_text(texts[name], encoding="utf-8", newline="")
        else:
            files.link(folder / name, links[name], ours=False)
    return folder
