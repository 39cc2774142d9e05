"""The one pass over the source's lossless tensors, which compares a file with them and runs them in llama.cpp.

It runs in the converter's worker: while the file is being written, or for a finished file in a conversion of its own.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.conversion import lossless
from portkit.conversion.context import ConversionContext
from portkit.errors import PortkitError, first_line
from portkit.events import SILENT
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Engine
from portkit.system.worker import server
from portkit.verification.sharing import shared_result
from portkit.verification.tensors import DESCRIPTIVE, Comparison

if TYPE_CHECKING:
    from portkit.verification.comparing import Comparer
    from portkit.wrappers.lossless_model import LosslessModel

# Runs a model with the engine that it is given. It has to pickle, and so does its result.
Job = Callable[[Engine, GgufModel], Any]


@dataclass(frozen=True)
class PassResult:
    comparison: Comparison
    outputs: Any = None  # the job's result, if it ran
    error: str = ""  # how the job crashed, if it did


@dataclass(frozen=True)
class LosslessPass:
    engine: Engine
    job: Job | None = None  # it runs on the file's metadata with the lossless weights, unless the file is all F32
    shared: Path | None = None  # a folder in which the outputs of one source share the job's result
    model: GgufModel | None = None  # the file, if it is not being written

    def as_consumer(self) -> "LosslessPass":
        """Return it without the user's reporter, which stays in this process."""
        return replace(self, engine=replace(self.engine, runtime=replace(self.engine.runtime, reporter=SILENT)))

    def run(self, model: GgufModel, context: ConversionContext) -> PassResult:
        """Make the pass for a finished file. Raises PortkitError if the source doesn't convert."""
        keeps_fp8 = any(tensor.type == "F8_E4M3" for _, tensor in model.tensors.values())  # as only `auto` does
        pre_tokenizer = model.header.metadata.get("tokenizer.ggml.pre")  # the tokens check verifies it
        consumer = replace(self.as_consumer(), model=model)
        result = lossless.consume(context, "auto" if keeps_fp8 else "f32", pre_tokenizer, consumer, "Comparing tensors")
        assert result
        return result

    def __call__(self, source: "LosslessModel", being_written: GgufModel | None) -> PassResult | None:
        from portkit.verification.comparing import Comparer

        if being_written and not source.is_lossless:  # a conversion to f32 will have to tell
            return None
        model = being_written or self.model
        assert model
        if not being_written:
            server.send("planned", sum(tensor.nbytes for _, tensor in model.tensors.values()))
        done: Callable[[int], None] = (lambda _: None) if being_written else partial(server.send, "wrote")
        comparer = Comparer(model, source, self.engine.runtime.ggml, done)
        try:
            outputs = self._run_job(self.job, model, comparer) if self.job and is_lossy(model) else None
        except Exception as error:
            if being_written or isinstance(error, PortkitError):
                raise
            # If the source is at fault, finishing raises it again. If not, the comparison must not be lost.
            return PassResult(comparer.finish(), error=f"{type(error).__name__}: {first_line(error)}")
        return PassResult(comparer.finish(), outputs)

    def _run_job(self, job: Job, model: GgufModel, comparer: "Comparer") -> Any:
        runtime = replace(self.engine.runtime, reporter=server.Relay())
        engine = replace(self.engine, runtime=runtime).in_f32(comparer.feed)
        if not self.shared or comparer.result.compared.keys() != model.tensors.keys():
            return job(engine, model)
        # The lossless values don't depend on the output's type, so another output's result holds for this one.
        metadata = {key: value for key, value in model.header.metadata.items() if not key.startswith(DESCRIPTIVE)}
        types = sorted((name, tensor.type) for name, tensor in comparer.result.compared.items())
        return shared_result(
            self.shared,
            (metadata, types),
            lambda: job(replace(engine, scratch=Path(tempfile.mkdtemp(dir=self.shared))), model),
        )


def is_lossy(model: GgufModel) -> bool:
    return any(tensor.type != "F32" for _, tensor in model.tensors.values())
