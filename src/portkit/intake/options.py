"""The choices of one conversion."""

import argparse
import os
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.errors import InputError
from portkit.fitting.plan import Plan
from portkit.upstream.planner import Recipe

PathLike = str | os.PathLike[str]
# With these, upstream writes a part of the model or a companion to it. The first four name the file.
PARTS = ("mmproj", "mtp", "ple_only", "dspark", "no_ple", "vocab_only", "target_model_dir")


@dataclass(frozen=True)
class Asked:
    """What the words after `--` ask of upstream: the options that its own parser has set, by their names there."""

    names: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def flag(self, *names: str) -> str | None:
        """The first of these that is set, as it is spelt in full."""
        return next((f"--{name.replace('_', '-')}" for name in names if name in self.names), None)


@dataclass(frozen=True, kw_only=True)
class Options:
    outtype: str | None = None
    outfile: str | None = None
    overwrite: bool = False  # replace a file that the rule in `conversion.replacing` protects
    model_name: str | None = None
    upstream: str | None = None
    without: tuple[str, ...] = ()
    skip_checks: tuple[str, ...] = ()
    pre_tokenizer: str | None = None
    trust_remote_code: bool = False
    imatrix: Path | None = None
    calibration: Path | None = None
    tensor_types: tuple[str, ...] = ()  # each as PATTERN=TYPE
    token_embedding_type: str | None = None
    output_tensor_type: str | None = None
    plan: Plan | None = None  # a lock's, in place of a search
    runtime: PathLike | None = None
    quantizer: str | None = None  # the llama.cpp commit whose build quantizes, if not the pin or `runtime`
    keeps_levels: bool = True  # of a 4-bit source, in Q4_0 and Q4_1
    max_kl: float | None = None
    mmproj: bool = True  # write a tower's projector too
    largest_file: int | None = None  # bytes. If a shard would have more, TooLarge is raised before it is written.
    stream: bool = False  # read the weights from the hub, and don't store them
    wrapper: Path | None = None
    upstream_args: tuple[str, ...] = ()
    asked: Asked = Asked()  # filled in from `upstream_args` when the conversion begins
    single_use: bool = False  # nothing will follow this conversion in the calling process

    @property
    def excuse(self) -> str | None:
        """Whoever leaves a patch out has asked to see what upstream does without it."""
        return f"--without {self.without[0]}. Don't use this file" if self.without else None

    @property
    def type_flags(self) -> tuple[str, ...]:
        """In llama-quantize's words."""
        given = [("--tensor-type", each) for each in self.tensor_types]
        given += [
            ("--token-embedding-type", self.token_embedding_type or ""),
            ("--output-tensor-type", self.output_tensor_type or ""),
        ]
        return tuple(word for pair in given if pair[1] for word in pair)

    def recipe(self, outtype: str, plan: Plan | None = None) -> Recipe:
        return Recipe(plan.mix if plan else outtype, self.imatrix, self.type_flags, plan.types if plan else {})

    def asking(self, name: str) -> "Options":
        """With one more of upstream's flags, by its name in upstream's parser."""
        words = (*self.upstream_args, f"--{name.replace('_', '-')}")
        return replace(self, upstream_args=words, asked=Asked(self.asked.names | {name}))

    def settled(self) -> "Options":
        """With portkit's own flags taken out of the words for upstream, which must never choose where to write."""
        parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
        for flag in ("--outfile", "--outtype", "--model-name"):
            parser.add_argument(flag)
        try:
            ours, rest = parser.parse_known_args(self.upstream_args)
        except (argparse.ArgumentError, SystemExit) as error:
            raise InputError(f"The words after `--` are incomplete or ambiguous: {error}. Spell them out.") from error
        outtype, name = ours.outtype or self.outtype, ours.model_name or self.model_name
        if name and name.encode(errors="replace").decode() != name:
            raise InputError(f"--model-name {name!a} is not valid UTF-8. Set your terminal to UTF-8, or use ASCII.")
        return replace(
            self,
            outtype=outtype.lower() if outtype else None,
            outfile=ours.outfile or self.outfile,
            model_name=name,
            upstream_args=tuple(rest),
        )
