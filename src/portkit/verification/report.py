"""The result of a verification."""

from dataclasses import dataclass

from portkit.checks import FAILED, NOT_RUN, Check
from portkit.errors import ConversionError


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

    @property
    def passed(self) -> bool:
        """Whether no check failed and, in strict mode, every check ran."""
        return all(check.status != FAILED for check in self.checks) and (self.complete or not self.strict)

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
    def __init__(self, report: Report) -> None:
        super().__init__(f"The converted file is not the same model as its source.\n{report.summary(FAILED)}")
        self.report = report
