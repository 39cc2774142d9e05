"""Decides which of a release's files are current, so that a later run keeps them."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from portkit.checks import NOT_RUN
from portkit.conversion.context import ConversionContext
from portkit.conversion.manifest import ImatrixManifest, Manifest, Origin, OutputFile
from portkit.conversion.outtypes import IMATRIX, PROJECTOR, is_size
from portkit.conversion.port import wrapper_files
from portkit.conversion.replacing import Folder
from portkit.errors import PortkitError
from portkit.options import Options, SourceOptions
from portkit.releases.plan import ReleasePlan
from portkit.runtime.binaries import Runtime
from portkit.system.fingerprint import fingerprint
from portkit.system.hashes import cached_sha256


@dataclass
class ReleaseState:
    plan: ReleasePlan
    context: ConversionContext
    origin: Origin
    runtime: Runtime
    failed: dict[str, str] = field(default_factory=dict)
    made: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> list[Path]:
        options = self.plan.options
        given = (options.calibration, options.imatrix, self.context.options.wrapper)
        return [*self.context.inputs[0].files.values(), *(path for path in given if path)]

    def options_for(self, outtype: str) -> Options:
        """Return the options of a type, the projector or the imatrix, with only the imatrix and text that it uses."""
        plan, given = self.plan, self.plan.options
        if outtype == IMATRIX:
            return plan.options_for(outtype)
        imatrix = plan.path(IMATRIX) if outtype != PROJECTOR and plan.is_guided(outtype) else None
        return replace(
            plan.options_for(outtype), imatrix=imatrix, calibration=given.calibration if is_size(outtype) else None
        )

    def fingerprint(self, outtype: str) -> str:
        """Return the fingerprint of everything that goes into a type, the projector or the imatrix."""
        if outtype == IMATRIX and self.plan.options.imatrix:
            return fingerprint(self.plan.options.imatrix)
        # None of these changes a file's bytes, and the source is there by its hashes.
        neutral: dict[str, Any] = {each.name: each.default for each in fields(SourceOptions)}
        options = replace(self.options_for(outtype), mmproj=True, overwrite=False, strict=False, **neutral)
        port = (self.plan.target.name, wrapper_files(options.wrapper))
        return fingerprint(self.origin, self.context.commit, options, port, self.runtime.binaries)

    def matrix(self) -> ImatrixManifest | None:
        """Return the imatrix's manifest, if the imatrix is current."""
        given = self.plan.options.imatrix
        with suppress(PortkitError):
            found = ImatrixManifest.read(self.plan.manifest(IMATRIX))
            # One from before there were fingerprints may hold paths.
            is_given = given and found.fingerprint and cached_sha256(given) == found.output.sha256
            if (is_given or found.fingerprint == self.fingerprint(IMATRIX)) and self._are_unchanged(found.outputs):
                return found
        return None

    def manifest(self, outtype: str) -> Manifest | None:
        """Return the manifest of a type or of the projector, if its files are current."""
        with suppress(PortkitError):
            found = Manifest.read(self.plan.manifest(outtype))
            return found if self._is_current(found, outtype) and self._are_unchanged(found.outputs) else None
        return None

    def _is_current(self, found: Manifest, outtype: str) -> bool:
        is_model, files = outtype != PROJECTOR, self.context.source.files
        opened = {name: digest for name, digest in found.source.files.items() if name not in self.origin.files}
        return (
            not (is_model and self.plan.is_guided(outtype) and not self.matrix())
            and found.fingerprint == self.fingerprint(outtype)
            and all(name in files and cached_sha256(files[name]) == digest for name, digest in opened.items())
            and not (self.plan.options.strict and any(each.result == NOT_RUN for each in found.checks.values()))
            and (not is_model or outtype in self.made or self._is_split_as_asked(found.outputs))
        )

    def _are_unchanged(self, outputs: list[OutputFile]) -> bool:
        return all(Folder(self.plan.folder).sha256(each.file) == each.sha256 for each in outputs)

    def _is_split_as_asked(self, outputs: list[OutputFile]) -> bool:
        most, earlier = self.plan.largest_file, self.plan.earlier
        is_as_asked = not outputs[1:] or not earlier or earlier.largest_file == most
        return is_as_asked and max(each.size for each in outputs) <= most
