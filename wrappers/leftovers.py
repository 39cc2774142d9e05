"""Follows each stored tensor through upstream's lazy graphs, to see that none is left behind."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.quantization import quantized_modules
from portkit.checkpoint.schemes import FLOATS
from portkit.checks import Findings
from portkit.errors import PortkitError, list_some
from portkit.patching import Original, Upstream, hooked
from portkit.reference import modeling, used_tensors
from portkit.upstream.flags import PARTS
from portkit.wrappers.job import ConverterJob

ORIGIN = "portkit_origin"
# These are often left, and rightly. Asking transformers about them would only cost time.
NO_WEIGHTS = re.compile(r"inv_freq$|masked_bias$|\.(attn|attention)\.bias$|position_ids$|(^|\.)mtp\.")


class Ledger:
    """A tensor is taken once it is evaluated, or is part of one that will be written."""

    def __init__(self, upstream: Upstream) -> None:
        self.base, self.lazy = upstream["ModelBase"], upstream["gguf.LazyBase"]
        self.offered, self.taken = set[str](), set[str | None]()

    @contextmanager
    def kept(self) -> Iterator[None]:
        if not hasattr(self.base, "index_local_tensors"):  # an older commit
            yield
            return
        with hooked(self.base, "index_local_tensors", self._index), hooked(self.lazy, "to_eager", self._evaluate):
            yield

    def _index(self, original: Original, model: Any, *args: Any) -> dict[str, Any]:
        loaders = original(*args)
        renamed = getattr(model, "_source_tensor_names", {})
        self.offered.update(renamed)
        origins = {new: old for old, new in renamed.items()}
        return {name: partial(self._load, origins.get(name), load) for name, load in loaders.items()}

    def _load(self, name: str | None, load: Callable[[], Any]) -> Any:
        if isinstance(tensor := load(), self.lazy):
            vars(tensor)[ORIGIN] = name
        else:
            self.taken.add(name)
        return tensor

    def _evaluate(self, original: Original, cls: type, t: Any) -> Any:
        self.take(t)
        return original(t)

    def take(self, *values: Any) -> None:
        left, seen = list(values), set[int]()
        while left:
            if isinstance(value := left.pop(), (list, tuple)):
                left += value
            elif isinstance(value, self.lazy) and id(value) not in seen:
                seen.add(id(value))
                self.taken.add(vars(value).get(ORIGIN))
                left += value._args


def check_leftovers(ledger: Ledger, job: ConverterJob, findings: Findings) -> None:
    checkpoint = job.checkpoint
    if flag := job.flags.first(*PARTS):
        findings.not_run(f"With {flag} only a part of a model is written.", "leftovers")
    elif not ledger.offered:
        findings.not_run("This converter reads the tensors in a way that portkit doesn't follow.", "leftovers")
    elif (left := _left(ledger, checkpoint)) and not modeling.is_known(checkpoint):
        findings.not_run(modeling.unknown(checkpoint), "leftovers")
    else:
        try:
            lost = used_tensors.used(checkpoint, left) if left else []
        except PortkitError as error:
            findings.not_run(f"The converter leaves out {list_some(left)}, and {error}", "leftovers")
            return
        findings.ran("leftovers")
        if lost:
            fault = f"llama.cpp's converter leaves out {list_some(lost)}, which transformers uses."
            cure = "The checkpoint is sound; llama.cpp doesn't support this variant of the architecture."
            findings.refuse_unless(job.excuse, fault, cure, "leftovers", "miniature")


def _left(ledger: Ledger, checkpoint: Checkpoint) -> list[str]:
    """The head and quantized weights have checks of their own."""
    untaken = ledger.offered - ledger.taken
    left = [
        name
        for name, info in checkpoint.tensors.items()
        if (name in untaken or info.key in untaken) and info.dtype in FLOATS
        if name != checkpoint.head and not NO_WEIGHTS.search(name) and not OTHER_TOWERS.search(name)
    ]
    quantized = quantized_modules(checkpoint) if left else {}
    return [
        name
        for name in left
        if name.rpartition(".")[0] not in quantized
        and not (name.endswith("bias") and tensors.is_zero(checkpoint.tensors[name]))
    ]
