"""Collects every problem of a checkpoint, so that one run reports them all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from portkit.errors import InputError
from portkit.events import SILENT, Reporter

SKIPPABLE = {
    "adapter": "an unmerged adapter lies beside the weights",
    "head": "llama.cpp would drop a trained output head",
    "metadata": "the output's metadata disagrees with its tensors",
    "quantization": "quantized weights are incomplete",
    "settings": "llama.cpp would ignore a setting",
    "shapes": "the config disagrees with the tensors",
    "targets": "llama.cpp would ignore an adapter's target",
    "tokenizer": "the vocabulary is missing or doesn't fit",
    "values": "a value is not finite",
}


class Refusal(InputError):
    """Every problem found so far, one a line."""

    @property
    def problems(self) -> list[str]:
        return str(self).split("\n")


class Findings:
    def __init__(self, skip: Iterable[str] = (), reporter: Reporter = SILENT) -> None:
        self.skip = tuple(skip)
        self.reporter = reporter
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.all_skippable = True
        if unknown := sorted(set(self.skip) - set(SKIPPABLE)):
            raise InputError(f"There is no check named {unknown[0]}. --skip-check takes: {', '.join(SKIPPABLE)}.")

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.reporter.warn(message)

    def refuse(self, message: str, check: str | None = None) -> None:
        """Record a problem. One that names its `check` can be overridden."""
        if check in self.skip:
            self.warn(f"{message} (Going on, because of --skip-check {check}.)")
            return
        line = " ".join(message.split("\n")) + (f" (To override: --skip-check {check}.)" if check else "")
        self.all_skippable &= check is not None
        if line not in self.problems:
            self.problems.append(line)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Turn bad input inside the block into a recorded problem."""
        try:
            yield
        except InputError as error:
            for line in error.problems if isinstance(error, Refusal) else [str(error)]:
                self.refuse(line)

    def raise_problems(self) -> None:
        if self.problems:
            raise Refusal("\n".join(self.problems))
