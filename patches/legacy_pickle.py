"""Upstream memory-maps `.bin` weights, which fails on files in the format from before torch 1.6."""

import io
import zipfile
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Sample, Upstream, samples


def has_old_files(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(".bin") and not zipfile.is_zipfile(path) for name, path in checkpoint.weights.items())


def load_without_mmap(original: Original, file: Any, **options: Any) -> Any:
    return original(file, **options | {"mmap": zipfile.is_zipfile(file), "weights_only": True})


def fixed(upstream: Upstream) -> bool:
    import torch

    usual, file = samples.llama(), io.BytesIO()
    torch.save(usual.tensors, file, _use_new_zipfile_serialization=False)
    old = Sample(usual.files).with_files({"pytorch_model.bin": file.getvalue()})
    return old.convert(upstream).has_tensors_of(usual.convert(upstream))


PATCH = Patch(status=Pending(), applies=has_old_files, hooks={"torch.load": load_without_mmap}, fixed=fixed)
