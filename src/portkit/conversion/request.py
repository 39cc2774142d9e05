"""A conversion, described as data."""

from dataclasses import dataclass

from portkit.checkpoint.source import Source
from portkit.intake.adapters import Base
from portkit.intake.options import Options
from portkit.intake.targets import Target


@dataclass(frozen=True)
class Request:
    """It holds no callback and nothing that is open, so it pickles, and can be sent to another machine."""

    target: Target
    options: Options
    base: Base | None = None  # set when the target is an adapter, to be converted for this base
    merge: Source | None = None  # an adapter to merge into the target
    more_types: tuple[str, ...] = ()  # further files from the same reading of the source
    verify: bool = False
    strict: bool = False  # verify, and publish only if every check ran

    @property
    def outtypes(self) -> tuple[str, ...]:
        return str(self.options.outtype), *self.more_types

    @property
    def proves(self) -> bool:
        return self.verify or self.strict
