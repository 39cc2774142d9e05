"""Defines every check and its result, and collects a run's results and problems to report them together."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

from portkit.errors import InputError
from portkit.events import SILENT, Reporter

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
LIMITED = "limited"  # the file is as accurate as llama.cpp allows, but doesn't quite match the source
WITHOUT_PROOF = "To write the file unproven, give --no-verify."
RESULTS = (PASSED, LIMITED, NOT_RUN, FAILED)  # best to worst; a check with several parts gets the worst status


class Stage(Flag):
    """When a check runs. A check that runs in two stages is repeated in the second, with more evidence."""

    SOURCE = auto()  # on the checkpoint, before any file is planned
    PLAN = auto()  # on the tensors and metadata that the converter is about to write
    WRITTEN = auto()  # on the file, without running it
    PROOF = auto()  # by `verify`, on every model
    PROOF_IF_APPLICABLE = auto()  # by `verify`, for some files or flags
    PROJECTOR = auto()  # by `verify`, on a projector


@dataclass(frozen=True)
class CheckKind:
    name: str  # its key in stored files and in --json
    stages: Stage
    meaning: str  # what a pass means
    skippable: bool = False  # whether --skip-check overrides its refusal
    on_card: bool = False  # whether a release's card lists it as proven
    optional: bool = False  # whether a file is proven even if this check can't run


_SOURCE, _PLAN, _WRITTEN, _PROOF, _SOME, _PROJECTOR = Stage
# Reports list the checks in this order.
CHECKS = {
    kind.name: kind
    for kind in (
        CheckKind("code", _SOURCE | _SOME, "The model is not defined by code that portkit may not run.", True),
        CheckKind("modules", _SOURCE, "llama.cpp runs each module of modules.json.", True),
        CheckKind("quantization", _SOURCE, "Each quantized weight is whole, and its options are known.", True),
        CheckKind("tokenizer", _SOURCE, "The vocabulary fits the embeddings.", True),
        CheckKind("shapes", _SOURCE, "The tensors have the shapes that the config calls for.", True),
        CheckKind("miniature", _SOURCE, "llama.cpp and transformers agree on a miniature.", True),
        CheckKind("targets", _SOURCE, "llama.cpp adapts each of the adapter's targets.", True),
        CheckKind("head", _PLAN, "llama.cpp drops no trained output head.", True),
        CheckKind("ternary", _WRITTEN, "Weights that get a ternary type are ternary.", True),
        CheckKind("leftovers", _WRITTEN, "Every tensor that transformers uses is in the file.", True),
        CheckKind("values", _WRITTEN, "Every value is finite.", True),
        CheckKind("loads", _WRITTEN | _PROOF, "llama.cpp opens the file, and builds its graph.", True),
        CheckKind("tokens", _PROOF, "Text is split into the source's tokens.", on_card=True),
        CheckKind(
            "settings",
            _PLAN | _PROOF,
            "No setting of the config is known to be lost in llama.cpp.",
            True,
            optional=True,
        ),
        CheckKind("metadata", _PLAN | _PROOF, "The metadata describes the tensors that the source converts to.", True),
        CheckKind(
            "tensors", _PROOF, "Every row of every tensor is the source's, within its type's error.", on_card=True
        ),
        CheckKind("lossless", _SOME, "With unquantized weights, it computes what transformers computes.", on_card=True),
        CheckKind("logits", _PROOF, "Its outputs were compared with transformers'.", on_card=True),
        CheckKind("range", _PROOF, "The outputs agree at far positions too.", on_card=True, optional=True),
        CheckKind("chat", _PROOF, "The chat template renders as in transformers.", on_card=True, optional=True),
        CheckKind(
            "adapter",
            _SOURCE | _SOME,
            "No adapter that comes with the weights is left without effect.",
            True,
            optional=True,
        ),
        CheckKind("device", _SOME, "Every operation runs on the device."),
        CheckKind("projector", _PROJECTOR, "The projector's tensors are the source's.", on_card=True),
        CheckKind("audio", _PROJECTOR, "A sound gives the source's embeddings."),
        CheckKind("image", _PROJECTOR, "An image gives the source's embeddings.", on_card=True),
        CheckKind("perplexity", _SOME, "The perplexity is the published one.", optional=True),
    )
}
SKIPPABLE = tuple(sorted(name for name, kind in CHECKS.items() if kind.skippable))


def checks_of(stage: Stage, only: bool = False) -> tuple[str, ...]:
    """Return the names of the checks that run in a stage, or with `only`, in that stage and no other."""
    return tuple(name for name, kind in CHECKS.items() if (kind.stages == stage if only else stage in kind.stages))


@dataclass(frozen=True)
class Check:
    """Holds the result of one check."""

    name: str
    status: str  # one of RESULTS
    figure: str = ""  # what was measured, in a few words
    threshold: str = ""
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)  # the measurements as data

    @property
    def result(self) -> str:
        """The status, under the name that a manifest gives it."""
        return self.status

    @property
    def reason(self) -> str:
        """The figure and the detail, joined into one string."""
        return " ".join(filter(None, (self.figure and f"{self.figure}.", self.detail)))

    def stored(self) -> dict[str, str]:
        """Return the dict that a manifest stores under this check's name."""
        return {"result": self.status, "reason": self.reason}


def worst(checks: Iterable[Check]) -> Check:
    """Return the first of the checks that has the worst status."""
    return max(checks, key=lambda check: RESULTS.index(check.status))


class Refusal(InputError):
    """An error that lists every problem found so far, one per line."""

    @property
    def problems(self) -> list[str]:
        return str(self).split("\n")


def unproven(checks: Mapping[str, Check]) -> list[str]:
    """Return one line for each reason why checks didn't run, with the names of those checks."""
    by_reason: dict[str, list[str]] = {}
    for name, check in checks.items():
        if check.status == NOT_RUN:
            by_reason.setdefault(check.reason, []).append(name)
    return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]


class Findings:
    def __init__(
        self,
        skip: Iterable[str] = (),
        reporter: Reporter = SILENT,
        tell: Callable[[Check], None] | None = None,
    ) -> None:
        """Start with no results. `tell` is called with each recorded check, so that a worker can forward it."""
        self.skip = tuple(skip)
        self.reporter, self.tell = reporter, tell
        self.checks: dict[str, Check] = {}
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.all_skippable = True
        if unknown := sorted(set(self.skip) - set(SKIPPABLE)):
            raise InputError(f"There is no check named {unknown[0]}. --skip-check takes: {', '.join(SKIPPABLE)}.")

    def branch(self, checks: Mapping[str, Check] | None = None) -> "Findings":
        """Return a copy for one of several outputs. It shares the warnings and problems, but not the check results."""
        duplicate = copy(self)
        duplicate.checks = dict(self.checks if checks is None else checks)
        return duplicate

    def fresh(self, reporter: Reporter = SILENT) -> "Findings":
        """Return a copy with the check results but no warnings or problems, for work that continues elsewhere."""
        duplicate = Findings(self.skip, reporter)
        duplicate.checks = dict(self.checks)
        return duplicate

    def record(self, check: Check) -> None:
        self.checks[check.name] = worst([self.checks.get(check.name, check), check])
        if self.tell:
            self.tell(check)

    def ran(self, *names: str) -> None:
        """Record these checks as passed. A failure recorded under the same name takes precedence."""
        for name in names:
            self.record(Check(name, PASSED, detail=CHECKS[name].meaning))

    def not_run(self, reason: str, *names: str) -> None:
        for name in names:
            self.record(Check(name, NOT_RUN, detail=reason))

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self.reporter.warn(message)

    def refuse(self, message: str, check: str | None = None, also: str | None = None) -> None:
        """Record a problem. If it names a `check`, --skip-check with that name or with `also` makes it a warning."""
        if check:
            self.record(Check(check, FAILED, detail=message))
        if skipped := next((name for name in (check, also) if name in self.skip), None):
            self.warn(f"{message} (Going on, because of --skip-check {skipped}.)")
            return
        line = " ".join(message.split("\n")) + (f" (To override: --skip-check {check}.)" if check else "")
        self.all_skippable &= check is not None
        if line not in self.problems:
            self.problems.append(line)

    def refuse_unless(self, excuse: str | None, fault: str, cure: str, check: str, also: str) -> None:
        """Record the check as failed, and refuse. If `excuse` gives a reason to continue, only warn."""
        if excuse:
            self.record(Check(check, FAILED, detail=fault))
            self.warn(f"{fault} (Going on, because of {excuse}.)")
        else:
            self.refuse(f"{fault} {cure}", check, also)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record an InputError from the block as a problem, instead of raising it."""
        try:
            yield
        except InputError as error:
            for line in error.problems if isinstance(error, Refusal) else [str(error)]:
                self.refuse(line)

    def raise_problems(self) -> None:
        if self.problems:
            raise Refusal("\n".join(self.problems))
