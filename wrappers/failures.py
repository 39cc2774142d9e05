"""Turns exceptions from llama.cpp's converter into errors that say what to do next."""

import json
import linecache
import re
import traceback
from pathlib import Path

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.adapter import MERGE
from portkit.checkpoint.quantization import decoded_shapes
from portkit.checkpoint.validation.structure import NO_VOCABULARY, has_vocabulary
from portkit.errors import ConversionError, InputError, PortkitError, first_line, raise_if_disk_full
from portkit.patching.session import Session
from portkit.reference import modeling
from portkit.reference.shapes import purpose
from portkit.wrappers import classes
from portkit.wrappers.job import ConverterJob

QUOTED = re.compile(r"""["']([\w.]+)["']""")
TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
AT_FAULT = "transformers loads this model's config and weights, so they are not at fault."
NO_PROCESSOR = (
    "The processor wasn't saved with this model, and the tower needs its settings. Copy preprocessor_config.json or "
    "processor_config.json from the base model, or call the processor's save_pretrained() on this folder."
)
NEXT = "--verbose shows its log; RECIPE.md explains how to write a patch."


def explain(error: BaseException, job: ConverterJob, session: Session, log: list[str]) -> PortkitError:
    checkpoint, frames = job.checkpoint, traceback.extract_tb(error.__traceback__)
    text = first_line(error)
    if isinstance(error, SystemExit):
        text = next((line.partition("to-gguf:")[2] for line in log if line.startswith("ERROR")), log[-1] if log else "")
    raise_if_disk_full(error, "Writing")
    if isinstance(error, MemoryError):
        return ConversionError("The conversion ran out of memory. Free some, and run it again.")
    if re.fullmatch(r"Model \S+ is not supported|Failed to detect model architecture", text):
        return InputError(_unknown_architecture(job))
    if "mmproj" in job.flags and isinstance(error, KeyError) and not kind.image_settings(checkpoint):
        return InputError(NO_PROCESSOR)
    if kind.has_task_head(checkpoint) and re.search(r"Can not map tensor '(score|classifier|v_head)", text):
        return InputError(kind.LOST_HEAD.format(checkpoint.architecture))
    if "tokenizer.model" in checkpoint.files and any(frame.name == "LoadFromFile" for frame in frames):
        return InputError(_explain_tokenizer_model(checkpoint))
    if not has_vocabulary(checkpoint) and any("vocab" in frame.name for frame in frames):
        return InputError(f"{checkpoint.source.label} {NO_VOCABULARY}")
    if text.startswith("Can not map tensor"):
        advice = MERGE if checkpoint.adapter else _explain_tensor(checkpoint, text.split("'")[1] if "'" in text else "")
        return InputError(f"{text}: llama.cpp's {checkpoint.architecture} has no place for it. {advice}")
    if isinstance(error, ImportError) and "mistral-common" in text:
        return ConversionError("Converting this model needs Mistral's library. Run `pip install mistral-common`.")
    if isinstance(error, ImportError):
        return ConversionError(f"Converting this model needs another package: {text}. Install it with pip.")
    in_upstream = [frame for frame in frames if Path(frame.filename).is_relative_to(session.upstream.root)]
    where = f" ({Path(in_upstream[-1].filename).name}, line {in_upstream[-1].lineno})" if in_upstream else ""
    error_type = "" if isinstance(error, SystemExit) else f"{type(error).__name__}: "
    statement = _source_of_statement(in_upstream[-1]) if in_upstream else ""
    message = f"llama.cpp's converter failed with {error_type}{text}{where}."
    # Show the condition, not the assertion's advice: that is untested, and some of it fails under transformers 5.
    if isinstance(error, AssertionError) and (not str(error) or "add_bos_token" in text) and statement:
        condition = statement.removeprefix("assert ").removesuffix(f', "{error}"')
        message = f"llama.cpp's converter failed with AssertionError{where}: it requires `{condition}`."
    if isinstance(error, NotImplementedError) and "uant" in text:
        return InputError(f"{message} Convert the original, unquantized checkpoint.")
    if isinstance(error, KeyError) and "tokenizer" in statement:
        return ConversionError(f"{message} It insists on that token for this architecture, and the tokenizer lacks it.")
    if isinstance(error, KeyError):
        return ConversionError(f"{message} {_explain_key(checkpoint, text)}")
    if checkpoint.adapter:
        return ConversionError(f"{message} {MERGE}")
    if tensor := next((name for name in QUOTED.findall(text) if name in checkpoint.tensors), None):
        return InputError(f"llama.cpp's converter can't place {tensor}{where}. {_explain_tensor(checkpoint, tensor)}")
    keys = [key for key in QUOTED.findall(statement) if key in checkpoint.settings]
    if keys:
        message += f" config.json has {', '.join(f'{key} = {json.dumps(checkpoint.settings[key])}' for key in keys)}."
    return ConversionError(f"{message} {AT_FAULT + ' ' if _loads_in_transformers(checkpoint) else ''}{NEXT}")


def _source_of_statement(frame: traceback.FrameSummary) -> str:
    lines = range(frame.lineno or 0, (frame.end_lineno or frame.lineno or 0) + 1)
    return " ".join(linecache.getline(frame.filename, number).strip() for number in lines)


def _loads_in_transformers(checkpoint: Checkpoint) -> bool:
    """Return whether transformers builds the model with no missing, unexpected or mismatched tensors."""
    try:
        cls, config = modeling.model_class(checkpoint), modeling.load_config(modeling.raw_config(checkpoint))
        report = modeling.load_weightless(cls, config, decoded_shapes(modeling.align_prefixes(checkpoint)))[1]
    except Exception:
        return False
    return not any(report[f"{fault}_keys"] for fault in ("missing", "unexpected", "mismatched"))


def _explain_tensor(checkpoint: Checkpoint, tensor: str) -> str:
    if not (tensor_purpose := purpose(checkpoint, tensor)):
        return "Whether the model needs it is not known, so don't drop it unless you know that it doesn't."
    used, keys = tensor_purpose
    if not used:
        return "transformers ignores it too, so it is a leftover in the checkpoint: save the weights without it."
    return f"The model needs it{f' ({keys})' if keys else ''}, so llama.cpp is at fault, and not the checkpoint."


def _explain_key(checkpoint: Checkpoint, text: str) -> str:
    """Return advice for a KeyError. Its text may name several keys, of which upstream needs any one."""
    keys, config = QUOTED.findall(text), json.dumps(checkpoint.config)
    if all(key in checkpoint.tensors or not key.isidentifier() for key in keys):
        return NEXT  # the key is a tensor or a token, not a setting
    if present := [key for key in keys if f'"{key}":' in config]:
        return f"config.json has {present[0]}, but the converter looks for it elsewhere: llama.cpp is at fault. {NEXT}"
    if _loads_in_transformers(checkpoint):
        return f"transformers loads this checkpoint without that key, so llama.cpp is at fault. {NEXT}"
    return "config.json has no such key. Compare it with the config of the published model; --verbose shows the log."


def _unknown_architecture(job: ConverterJob) -> str:
    checkpoint = job.checkpoint
    if "mmproj" in job.flags:
        return f"llama.cpp has no multimodal projector for {checkpoint.architecture}."
    if checkpoint.architecture:
        return classes.refusal(checkpoint)
    example = modeling.class_of_type(checkpoint.model_type) or "LlamaForCausalLM"
    return f'config.json has no architectures. Add the key, for example "architectures": ["{example}"].'


def _explain_tokenizer_model(checkpoint: Checkpoint) -> str:
    """Return the error for a tokenizer.model that sentencepiece can't parse."""
    with checkpoint.files["tokenizer.model"].open("rb") as file:
        if TIKTOKEN_LINE.match(file.read(100)):
            return (
                "tokenizer.model holds tiktoken's ranks, which don't say how a text is split or which tokens are "
                "special. Put the model's tokenizer.json beside the weights."
            )
    return "tokenizer.model is damaged: sentencepiece can't read it. Download it again."
