"""Defines every user option once. The public functions' keyword arguments and the CLI's flags are built from these."""

import argparse
import inspect
import os
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from portkit.checks import SKIPPABLE
from portkit.errors import InputError

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")
TOKEN_COUNTS, CONTEXTS = range(1024, 2**24 + 1), range(1, 2**22 + 1)


def option(default: Any, doc: str, metavar: str | None = None, *flags: str) -> Any:
    """Define an option. `flags` are its spellings on the command line, if they don't follow from its name."""
    return field(default=default, metadata={"doc": doc, "metavar": metavar, "flags": flags})


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Options for where the checkpoint is."""

    source: PathLike | None = option(None, "A folder or hub id to use instead of a port's source.", "SOURCE")
    revision: str | None = option(None, "A hub id's branch, tag or commit.", "REV")
    subfolder: str | None = option(None, "The folder in the source that holds the checkpoint.", "DIR")


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """Options for how the checkpoint is read and checked."""

    skip_checks: tuple[str, ...] = option(
        (), f"Turn a refusal into a warning: {', '.join(SKIPPABLE)}.", "CHECK", "--skip-check"
    )
    architecture: str | None = option(None, "Convert it as this class, such as LlamaForCausalLM.", "NAME")
    pre_tokenizer: str | None = option(None, "Force one of llama.cpp's pre-tokenizers.", "NAME")
    trust_remote_code: bool = option(False, "Let the checkpoint's own Python run.")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Options that change how the model chats."""

    chat_template: Path | None = option(None, "A Jinja chat template to use in place of the source's.", "FILE")
    stop_tokens: tuple[str, ...] = option((), "One more token to stop at. Repeatable.", "TEXT", "--stop-token")


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Options for what is written, and where."""

    outtype: str | None = option(
        None, "f32, f16, bf16, q8_0, q4_k_m or any llama-quantize type. The default is a port's own, or auto.", "TYPE"
    )
    outfile: str | None = option(
        None,
        "A folder to write into, or a file to write or replace. The default is named after the model, in this folder.",
        "PATH",
        "--outfile",
        "-o",
    )
    overwrite: bool = option(
        False, "Replace an existing file that portkit would refuse to, such as one from another source."
    )
    model_name: str | None = option(None, "The model's name in the metadata.", "NAME")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Options for converting a full model, as opposed to an adapter."""

    merge_lora: PathLike | None = option(None, "Merge this adapter into the model first.", "ADAPTER")
    mmproj: bool = option(True, "Write a vision or audio tower's projector too.")
    stream: bool = option(False, "Read a hub id's weights without storing them.")
    license: str | None = option(None, "The model's licence, such as apache-2.0, in place of the source's.", "ID")
    modelfile: bool = option(False, "Write a Modelfile for Ollama beside the output.")


@dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    """Options for where an adapter's base model is."""

    base: PathLike | None = option(
        None, "An adapter's base model, as a folder or hub id. The default is the one that it names.", "SOURCE"
    )
    base_revision: str | None = option(None, "The base model's branch, tag or commit.", "REV")
    base_subfolder: str | None = option(None, "The base model's folder in its source.", "DIR")


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions:
    """Options for the quantizer."""

    imatrix: Path | None = option(None, "An imatrix (importance matrix) to quantize with.", "FILE")
    calibration: Path | None = option(None, "Text or JSONL to calibrate on.", "FILE")
    calibration_tokens: int | None = option(
        None, "How many tokens to calibrate on. The default depends on the hardware.", "N"
    )
    rounding: str | None = option(
        None, "gptq gives a better file of the same size, slowly. The default, plain, is llama-quantize's.", "METHOD"
    )
    fit: str | int | None = option(None, "Write the best file within this size: bytes, 4.5GB or 4.25bpw.", "SIZE")
    fit_memory: str | int | None = option(
        None, "Write the best file that runs in this memory, such as 8GB, with its KV cache and buffers.", "SIZE"
    )
    context: int | None = option(None, "The context length that memory is counted for. The default is 4096.", "N")
    fit_kl: float | None = option(None, "Write the smallest file within this mean KL, such as 0.02.", "KL")
    allow_requantize: bool = option(False, "Quantize a GGUF that is quantized already, which adds error.")
    tensor_types: tuple[str, ...] = option(
        (), "The type of the tensors that match a pattern. Repeatable.", "PATTERN=TYPE", "--tensor-type"
    )
    token_embedding_type: str | None = option(None, "The type of the token embeddings.", "TYPE")
    output_tensor_type: str | None = option(None, "The type of the output head.", "TYPE")

    @property
    def uses_gptq(self) -> bool:
        return self.rounding == "gptq"

    @property
    def calibration_flags(self) -> tuple[str, ...]:
        """The rounding and the number of tokens, as a lock records them."""
        tokens = ("--calibration-tokens", str(self.calibration_tokens)) if self.calibration_tokens else ()
        return ("--rounding", "gptq") * self.uses_gptq + tokens

    @property
    def type_flags(self) -> tuple[str, ...]:
        """The per-tensor type overrides, as llama-quantize's arguments."""
        overrides = [("--tensor-type", each) for each in self.tensor_types]
        overrides += [
            ("--token-embedding-type", self.token_embedding_type or ""),
            ("--output-tensor-type", self.output_tensor_type or ""),
        ]
        return tuple(word for pair in overrides if pair[1] for word in pair)


@dataclass(frozen=True, kw_only=True)
class ProofOptions:
    """Options for whether a file is verified, and how strictly."""

    verify: bool = option(
        True,
        "Write the file only if it is proven against its source. --no-verify writes it unproven.",
        None,
        "--verify/--no-verify",
    )
    strict: bool = option(False, "Fail unless every check ran, including those that a proof can do without.")
    max_kl: float | None = option(None, "The threshold for the mean KL. The default depends on the file's type.", "KL")
    runtime: PathLike | None = option(None, "A folder of llama.cpp's binaries, in place of portkit's own build.", "DIR")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Options for how `verify` runs a file."""

    corpus: Path | None = option(None, "Another text to compare the logits on.", "FILE")
    device: str | None = option(None, "Run the file fully offloaded to this device, such as CUDA0.", "NAME")
    runtime_args: tuple[str, ...] = option((), "Extra llama-perplexity flags to run the file with.")


@dataclass(frozen=True, kw_only=True)
class ConverterOptions:
    """Options for llama.cpp's converter and its patches."""

    upstream: str | None = option(None, "Another llama.cpp commit than the pinned one.", "COMMIT")
    without: tuple[str, ...] = option((), "Leave a patch out. Repeatable.", "PATCH")
    wrapper: Path | None = option(None, "A convert_wrapper.py whose own patches apply too. A port sets this.", "FILE")
    upstream_args: tuple[str, ...] = option((), "More flags for llama.cpp's converter, which gets them as they are.")


@dataclass(frozen=True, kw_only=True)
class Options(
    SourceOptions,
    ReadingOptions,
    ChatOptions,
    OutputOptions,
    ModelOptions,
    AdapterOptions,
    QuantizationOptions,
    ProofOptions,
    RunOptions,
    ConverterOptions,
):
    """Holds the user's choices, and nothing else. A run's state is in `ConversionContext`."""

    def __post_init__(self) -> None:
        """Accept any iterable for a tuple, and a string for a path."""
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type == tuple[str, ...]:
                value = (value,) if value and isinstance(value, str) else tuple(value or ())
            elif each.type == Path | None:
                value = Path(value) if value else None
            elif each.type == str | None and isinstance(value, os.PathLike):
                value = os.fspath(value)
            object.__setattr__(self, each.name, value)
        if self.rounding not in (None, "plain", "gptq"):
            raise InputError(f"--rounding takes gptq or plain, and not {self.rounding}.")
        if (tokens := self.calibration_tokens) is not None and not (type(tokens) is int and tokens in TOKEN_COUNTS):
            raise InputError(f"--calibration-tokens takes a number from {TOKEN_COUNTS[0]:,} to {TOKEN_COUNTS[-1]:,}.")
        if self.context is not None and not (type(self.context) is int and self.context in CONTEXTS):
            raise InputError(f"--context takes a number of tokens, up to {CONTEXTS[-1]:,}.")
        if self.strict and not self.verify:
            raise InputError("--strict asks for every check, and --no-verify leaves some out. Give only one of them.")

    def without_calibration(self) -> "Options":
        return replace(self, calibration=None, calibration_tokens=None, rounding=None)

    def without_type_flags(self) -> "Options":
        return replace(self, tensor_types=(), token_embedding_type=None, output_tensor_type=None)

    def with_own_flags_from_upstream_args(self) -> "Options":
        """Take portkit's own flags out of the converter's arguments, which must never choose where to write."""
        parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
        for flag in ("--outfile", "--outtype", "--model-name"):
            parser.add_argument(flag)
        try:
            own_flags, rest = parser.parse_known_args(self.upstream_args)
        except (argparse.ArgumentError, SystemExit) as error:
            raise InputError(f"The words after `--` are incomplete or ambiguous: {error}. Spell them out.") from error
        outtype, name = own_flags.outtype or self.outtype, own_flags.model_name or self.model_name
        if name and name.encode(errors="replace").decode() != name:
            raise InputError(f"--model-name {name!a} is not valid UTF-8. Set your terminal to UTF-8, or use ASCII.")
        return replace(
            self,
            outtype=outtype.lower() if outtype else None,
            outfile=own_flags.outfile or self.outfile,
            model_name=name,
            upstream_args=tuple(rest),
        )


FIELDS = {each.name: each for each in fields(Options)}


def takes_options(*accepted: type | str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Declare which options a public function's `**options` accepts, by group or by name.

    They are added to its signature and to the `Args:` that end its docstring, and any other raises TypeError.
    """
    names = [
        name for each in accepted for name in ([each] if isinstance(each, str) else (f.name for f in fields(each)))
    ]

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        original = inspect.signature(function)
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type)
            for name in names
            for each in [FIELDS[name]]
        ]
        signature = original.replace(parameters=[*list(original.parameters.values())[:-1], *added])

        @wraps(function)
        def with_checked_options(*args: P.args, **kwargs: P.kwargs) -> T:
            signature.bind(*args, **kwargs)
            return function(*args, **kwargs)

        lines = (f"{name}: {FIELDS[name].metadata['doc']}" for name in names)
        documented = (textwrap.fill(line, 116, initial_indent=" " * 4, subsequent_indent=" " * 8) for line in lines)
        with_checked_options.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *documented])
        vars(with_checked_options).update(__signature__=signature, option_names=names)
        return with_checked_options

    return decorate
