"""What a lock holds of a conversion's measurements, which another machine's arithmetic would not repeat."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import ConfigDict

from portkit.conversion.manifest import Origin
from portkit.conversion.request import Request
from portkit.errors import InputError
from portkit.fitting.plan import Plan
from portkit.intake.options import Options
from portkit.intake.port import Port
from portkit.stored import Sha256, Stored
from portkit.system.machine import file_sha256


class Held(Stored):
    """The part of port.lock that a conversion reads."""

    model_config = ConfigDict(extra="ignore")
    FORMAT: ClassVar[int] = 2

    format: int = FORMAT
    source: Origin
    outtype: str
    type_flags: list[str] = []
    imatrix_sha256: Sha256 | None = None
    plan: Plan | None = None

    def choices(self, port: Port) -> dict[str, Any]:
        """As fields of `Options`."""
        if not self.imatrix_sha256:
            return {}
        if not port.matrix_path.is_file() or file_sha256(port.matrix_path) != self.imatrix_sha256:
            raise InputError(
                f"{port.matrix_path} is not the importance matrix that was locked. "
                "Restore it, or run `portkit lock --overwrite` to measure a new one."
            )
        return {"imatrix": port.matrix_path, "plan": self.plan}


def with_port(request: Request) -> Options:
    """The request's options. A port that is converted as it was locked gets the lock's matrix and plan."""
    target, given = request.target, request.options.settled()
    options, port = target.with_defaults(given), target.port
    varied = given.imatrix or given.calibration or given.model_name or given.upstream_args or request.merge
    if varied or not port or not port.matrix_path.exists() or not port.lock_path.exists():
        return options
    held = Held.read(port.lock_path)
    locked = (held.source.repo, held.source.revision, held.source.subfolder, held.outtype, tuple(held.type_flags))
    now = (
        target.source.repo,
        target.source.revision,
        target.source.subfolder,
        str(options.outtype).lower(),
        options.type_flags,
    )
    if held.source.repo and held.imatrix_sha256 and locked == now:
        return replace(options, calibration=None, **held.choices(port))
    return options
