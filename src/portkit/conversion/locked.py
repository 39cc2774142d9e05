"""Reuses the imatrix and the other choices in a port's lock, since another machine would measure different ones."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from pydantic import ConfigDict

from portkit.conversion.context import ConversionContext, LockedChoices
from portkit.conversion.manifest import Origin
from portkit.conversion.port import Port
from portkit.errors import InputError
from portkit.options import TOKEN_COUNTS, Options
from portkit.quantization.plan import FitPlan, Rounding
from portkit.stored import Sha256, Stored
from portkit.system.machine import file_sha256


class LockedRecipe(Stored):
    """The part of port.lock that a conversion reads."""

    model_config = ConfigDict(extra="ignore")
    FORMAT: ClassVar[int] = 3

    format: int = FORMAT
    source: Origin
    outtype: str
    type_flags: list[str] = []
    calibration_flags: list[str] = []
    imatrix_sha256: Sha256 | None = None
    plan: FitPlan | None = None
    rounding: Rounding | None = None

    def apply(self, context: ConversionContext, port: Port) -> ConversionContext:
        """Return the context with the lock's imatrix and rounding. Only GPTQ has to run the calibration text again."""
        options = replace(context.options.without_calibration(), imatrix=self.imatrix(port))
        if rounding := self.rounding:
            text, tokens = (
                context.options.calibration,
                context.options.calibration_tokens or max(rounding.tokens, TOKEN_COUNTS[0]),
            )
            options = replace(options, rounding=rounding.method, calibration=text, calibration_tokens=tokens)
        return replace(context, options=options)

    def imatrix(self, port: Port) -> Path | None:
        """Return the port's imatrix, if the lock has one and the file is still that one."""
        if not self.imatrix_sha256:
            return None
        if not port.imatrix_path.is_file() or file_sha256(port.imatrix_path) != self.imatrix_sha256:
            raise InputError(
                f"{port.imatrix_path} is not the imatrix that was locked. "
                "Restore it, or run `portkit lock --overwrite` to measure a new one."
            )
        return port.imatrix_path


def with_lock(context: ConversionContext, given: Options) -> ConversionContext:
    """Use the lock's imatrix and plan if the source and options match it. `given` lacks the port's defaults."""
    port, source, options = context.target.port, context.target.source, context.options
    is_customized = any((given.imatrix, given.model_name, given.upstream_args, context.target.merged))
    is_customized |= any((given.chat_template, given.stop_tokens))
    is_customized |= given != given.without_calibration()
    if is_customized or not port or not port.imatrix_path.exists() or not port.lock_path.exists():
        return context
    lock = LockedRecipe.read(port.lock_path)
    locked = (lock.source.repo, lock.source.revision, lock.source.subfolder, lock.outtype, tuple(lock.type_flags))
    requested = (source.repo, source.revision, source.subfolder, str(options.outtype).lower(), options.type_flags)
    if (
        not lock.source.repo
        or not lock.imatrix_sha256
        or locked != requested
        or tuple(lock.calibration_flags) != options.calibration_flags
    ):
        return context
    return replace(lock.apply(context, port), locked=LockedChoices(lock.plan))
