"""The result of a verification."""

from dataclasses import dataclass

from portkit.checks import CHECKS, FAILED, NOT_RUN, WITHOUT_PROOF, Check, Stage, checks_of
from portkit.errors import ConversionError

NEED_WEIGHTS = ("tensors", "logits")
MINIATURE = "peft, on a miniature of the base"  # the reference of an adapter whose base has no weights here


@dataclass(frozen=True)
class Report:
    file: str
    sha256: dict[str, str]  # of each shard, and of the adapter
    file_type: str
    reference: str
    runtime: str
    device: str
    checks: tuple[Check, ...]
    strict: bool = False
    header_only: bool = False  # then it passes without the checks that need weights, and the file is not proven
    caveat: str = ""  # what a pass doesn't show
    advice: str = ""  # what to try after a failure

    @property
    def passed(self) -> bool:
        """Whether the file is proven: no check failed, and each that a proof needs ran. In strict mode all have to."""
        is_missing = (
            each.status == NOT_RUN and (self.strict or not CHECKS[each.name].optional)
            for each in self.checks
            if not (self.header_only and each.name in NEED_WEIGHTS)
        )
        return all(check.status != FAILED for check in self.checks) and not any(is_missing)

    @property
    def complete(self) -> bool:
        """Whether every check ran."""
        return all(check.status != NOT_RUN for check in self.checks)

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    def summary(self, *statuses: str) -> str:
        chosen = (check for check in self.checks if check.status in statuses)
        return "\n".join(f"{check.name}: {check.reason}" for check in chosen)


class VerificationFailed(ConversionError):
    def __init__(self, report: Report, overridden: bool = False) -> None:
        """`overridden` says that the user has already accepted a difference, with a flag that the proof ignores."""
        if faults := report.summary(FAILED):
            lines = ["The converted file is not the same model as its source.", faults]
            lines += [f"Overriding a check doesn't turn the proof off. {WITHOUT_PROOF}"] * overridden
        else:
            lines = ["NOT PROVEN: these checks could not run.", report.summary(NOT_RUN)]
            of_tower = any(each.status == NOT_RUN and each.name in checks_of(Stage.PROJECTOR) for each in report.checks)
            lines += [WITHOUT_PROOF + " To write the language model alone, give --no-mmproj." * of_tower]
        super().__init__("\n".join(lines))
        self.report = report
