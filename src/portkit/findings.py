"""Collects every problem of a checkpoint, so that one run reports them all, and what became of each check."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass

from portkit.errors import InputError
from portkit.events import SILENT, Reporter

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
LIMITED = "limited"  # the file is as right as llama.cpp can be, and that is not quite the source
RESULTS = (PASSED, LIMITED, NOT_RUN, FAILED)  # a check in several parts ends as the last of these that any part has
# The checks that --skip-check can override, and what passing each means.
PASSING = {
    "adapter": "No unmerged adapter lies beside the weights.",
    "head": "llama.cpp drops no trained output head.",
    "leftovers": "Every tensor that transformers uses is in the file.",
    "loads": "llama.cpp opens the file, and builds its graph.",
    "miniature": "llama.cpp and transformers agree on a miniature.",
    "metadata": "The output's metadata agrees with its tensors.",
    "modules": "llama.cpp runs each module of modules.json.",
    "quantization": "No quantized weight is incomplete.",
    "settings": "The config has none of the settings that llama.cpp is known to ignore.",
    "shapes": "The tensors have the shapes that the config calls for.",
    "targets": "llama.cpp adapts each of the adapter's targets.",
    "tokenizer": "The vocabulary fits the embeddings.",
    "values": "Every value is finite.",
}
SKIPPABLE = tuple(PASSING)


class Refusal(InputError):
    """Every problem found so far, one a line."""

    @property
    def problems(self) -> list[str]:
        return str(self).split("\n")


@dataclass(frozen=True)
class Verdict:
    result: str
    reason: str = ""


def unproven(checks: Mapping[str, Verdict]) -> list[str]:
    """The checks that didn't run, one line for each reason."""
    by_reason: dict[str, list[str]] = {}
    for name, verdict in checks.items():
        if verdict.result == NOT_RUN:
            by_reason.setdefault(verdict.reason, []).append(name)
    return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]


class Findings:
    def __init__(
        self,
        skip: Iterable[str] = (),
        reporter: Reporter = SILENT,
        tell: Callable[[tuple[str, Verdict]], None] | None = None,
    ) -> None:
        """`tell` passes each verdict on, out of a worker."""
        self.skip = tuple(skip)
        self.reporter, self.tell = reporter, tell
        self.checks: dict[str, Verdict] = {}
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.all_skippable = True
        if unknown := sorted(set(self.skip) - set(SKIPPABLE)):
            raise InputError(f"There is no check named {unknown[0]}. --skip-check takes: {', '.join(SKIPPABLE)}.")

    def branch(self, checks: Mapping[str, Verdict] | None = None) -> "Findings":
        """For one of several outputs: the same warnings and problems, and verdicts of its own."""
        twin = copy(self)
        twin.checks = dict(self.checks if checks is None else checks)
        return twin

    def fresh(self, reporter: Reporter = SILENT) -> "Findings":
        """The verdicts so far, for work that goes on elsewhere."""
        twin = Findings(self.skip, reporter)
        twin.checks = dict(self.checks)
        return twin

    def record(self, check: str, verdict: Verdict) -> None:
        before = self.checks.setdefault(check, verdict)
        self.checks[check] = max(before, verdict, key=lambda each: RESULTS.index(each.result))
        if self.tell:
            self.tell((check, verdict))

    def ran(self, *checks: str) -> None:
        """They pass, unless something is refused in their name."""
        for check in checks:
            self.record(check, Verdict(PASSED, PASSING[check]))

    def not_run(self, reason: str, *checks: str) -> None:
        for check in checks:
            self.record(check, Verdict(NOT_RUN, reason))

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.reporter.warn(message)

    def refuse(self, message: str, check: str | None = None, also: str | None = None) -> None:
        """Record a problem. One that names its `check` can be overridden, by that name or by `also`."""
        if check:
            self.record(check, Verdict(FAILED, message))
        if skipped := next((name for name in (check, also) if name in self.skip), None):
            self.warn(f"{message} (Going on, because of --skip-check {skipped}.)")
            return
        line = " ".join(message.split("\n")) + (f" (To override: --skip-check {check}.)" if check else "")
        self.all_skippable &= check is not None
        if line not in self.problems:
            self.problems.append(line)

    def refuse_unless(self, excuse: str | None, fault: str, cure: str, check: str, also: str) -> None:
        """With an excuse it only warns, and the check is recorded as failed."""
        if excuse:
            self.record(check, Verdict(FAILED, fault))
            self.warn(f"{fault} (Going on, because of {excuse}.)")
        else:
            self.refuse(f"{fault} {cure}", check, also)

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
