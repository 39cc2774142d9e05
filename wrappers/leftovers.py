"""Finds source tensors that the converter drops, by tracing each one through its graphs of lazy tensors."""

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
# These are often dropped, and rightly so. Asking transformers about them would only cost time.
NO_WEIGHTS = re.compile(r"inv_freq$|masked_bias$|\.(attn|attention)\.bias$|position_ids$|(^|\.)mtp\.")


class Ledger:
    """A record of the source tensors `offered` to the converter, and those `taken`: evaluated, or part of an output."""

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
        pending, seen = list(values), set[int]()
        while pending:
            if isinstance(value := pending.pop(), (list, tuple)):
                pending += value
            elif isinstance(value, self.lazy) and id(value) not in seen:
                seen.add(id(value))
                self.taken.add(vars(value).get(ORIGIN))
                pending += value._args


def check_leftovers(ledger: Ledger, job: ConverterJob, findings: Findings) -> None:
    checkpoint = job.checkpoint
    if flag := job.flags.first(*PARTS):
        findings.not_run(f"With {flag} only a part of a model is written.", "leftovers")
    elif not ledger.offered:
        findings.not_run("This converter reads the tensors in a way that portkit doesn't follow.", "leftovers")
    elif (dropped := _dropped_tensors(ledger, checkpoint)) and not modeling.is_known(checkpoint):
        findings.not_run(modeling.unknown_architecture_message(checkpoint), "leftovers")
    else:
        try:
            needed = used_tensors.find_used_parameters(checkpoint, dropped) if dropped else []
        except PortkitError as error:
            findings.not_run(f"The converter leaves out {list_some(dropped)}, and {error}", "leftovers")
            return
        findings.ran("leftovers")
        if needed:
            fault = f"llama.cpp's converter leaves out {list_some(needed)}, which transformers uses."
            advice = "The checkpoint is sound; llama.cpp doesn't support this variant of the architecture."
            findings.refuse_unless(job.warn_only_reason, fault, advice, "leftovers", "miniature")


def _dropped_tensors(ledger: Ledger, checkpoint: Checkpoint) -> list[str]:
    """Return the float tensors that the converter dropped. The head and quantized weights have their own checks."""
    untaken = ledger.offered - ledger.taken
    dropped = [
        name
        for name, info in checkpoint.tensors.items()
        if (name in untaken or info.key in untaken) and info.dtype in FLOATS
        if name != checkpoint.head and not NO_WEIGHTS.search(name) and not OTHER_TOWERS.search(name)
    ]
    quantized = quantized_modules(checkpoint) if dropped else {}
    return [
        name
        for name in dropped
        if name.rpartition(".")[0] not in quantized
        and not (name.endswith("bias") and tensors.is_zero(checkpoint.tensors[name]))
    ]
