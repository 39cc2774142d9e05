"""Turns upstream's exceptions into advice."""

import difflib
import errno
import re
import traceback
from pathlib import Path

from portkit.checkpoint.adapter import MERGE
from portkit.checkpoint.static import NO_VOCABULARY, has_vocabulary
from portkit.errors import ConversionError, InputError, PortkitError, first_line
from portkit.patching.session import Session
from portkit.wrappers.job import Job


def explain(error: BaseException, job: Job, session: Session, log: list[str]) -> PortkitError:
    checkpoint, frames = job.checkpoint, traceback.extract_tb(error.__traceback__)
    text = first_line(error)
    if isinstance(error, SystemExit):
        text = next((line.partition("to-gguf:")[2] for line in log if line.startswith("ERROR")), log[-1] if log else "")
    if isinstance(error, OSError) and (error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "written" in text):
        return ConversionError(f"Writing failed: {text}. Free some disk space, or write to another disk.")
    if isinstance(error, MemoryError):
        return ConversionError("The conversion ran out of memory. Free some, and run it again.")
    if re.fullmatch(r"Model \S+ is not supported|Failed to detect model architecture", text):
        return InputError(_unknown_architecture(job, session))
    if not has_vocabulary(checkpoint) and any("vocab" in frame.name for frame in frames):
        return InputError(f"{checkpoint.source.label} {NO_VOCABULARY}")
    if text.startswith("Can not map tensor"):
        cure = MERGE if checkpoint.adapter else "If the model doesn't need that tensor, save the weights without it."
        return InputError(f"{text}: llama.cpp's {checkpoint.architecture} has no place for it. {cure}")
    if isinstance(error, ImportError):
        return ConversionError(f"Converting this model needs another package: {text}. Install it with pip.")
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(session.upstream.root)]
    where = f" ({Path(ours[-1].filename).name}, line {ours[-1].lineno})" if ours else ""
    kind = "" if isinstance(error, SystemExit) else f"{type(error).__name__}: "
    message = f"llama.cpp's converter failed with {kind}{text}{where}."
    if isinstance(error, NotImplementedError) and "uant" in text:
        return InputError(f"{message} Convert the original, unquantized checkpoint.")
    if isinstance(error, KeyError):
        return ConversionError(f"{message} Check that config.json has that key; --verbose shows the log.")
    if checkpoint.adapter:
        return ConversionError(f"{message} {MERGE}")
    return ConversionError(f"{message} --verbose shows its log; RECIPE.md explains how to write a patch.")


def _unknown_architecture(job: Job, session: Session) -> str:
    name = job.checkpoint.architecture
    registry = {kind.name: names for kind, names in session.upstream["ModelBase"]._model_classes.items()}
    if "mmproj" in job.options.asked:
        return f"llama.cpp has no multimodal projector for {name}. Leave out --mmproj."
    if not name:
        near = difflib.get_close_matches(f"{job.checkpoint.model_type.title()}ForCausalLM", registry["TEXT"], 1, 0.3)
        return f'config.json has no architectures. Add the key, for example "architectures": ["{"".join(near)}"].'
    near = difflib.get_close_matches(name, registry["TEXT"], 3, 0.3)
    return (
        f"llama.cpp doesn't support the architecture {name}. The nearest supported names: {', '.join(near)}. "
        "Check architectures in config.json, or try a newer commit with --upstream."
    )
