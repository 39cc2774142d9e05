"""Decides which of a release's files are current, so that a later run keeps them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from portkit.conversion.manifest import ImatrixManifest, Manifest, Origin, OutputFile
from portkit.conversion.outtypes import is_size
from portkit.conversion.reading import Reading
from portkit.conversion.replacing import Folder
from portkit.errors import PortkitError
from portkit.findings import NOT_RUN
from portkit.intake.port import wrapper_files
from portkit.releases.plan import MATRIX, PROJECTOR, Plan
from portkit.system.fingerprint import fingerprint
from portkit.system.hashes import cached_sha256
from portkit.upstream.runtime import Runtime


@dataclass
class Stock:
    plan: Plan
    reading: Reading
    origin: Origin
    runtime: Runtime
    failed: dict[str, str] = field(default_factory=dict)
    made: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> list[Path]:
        options = self.plan.options
        given = (options.calibration, options.imatrix, self.reading.options.wrapper)
        return [*self.reading.inputs[0].files.values(), *(path for path in given if path)]

    def fingerprint(self, outtype: str) -> str:
        """Return the fingerprint of everything that goes into a type, the projector or the imatrix."""
        plan = self.plan
        if outtype == MATRIX and plan.options.imatrix:
            return fingerprint(plan.options.imatrix)
        guided = outtype not in (MATRIX, PROJECTOR) and plan.is_guided(outtype)
        options = replace(
            plan.options_for(outtype),
            imatrix=plan.path(MATRIX) if guided else None,
            calibration=plan.options.calibration if outtype == MATRIX or is_size(outtype) else None,
            largest_file=None,  # it changes only the files that it splits
            mmproj=True,  # neither of these changes a file
            overwrite=False,
        )
        port = (plan.target.name, wrapper_files(options.wrapper))
        return fingerprint(self.origin, self.reading.commit, options, port, self.runtime.binaries)

    def matrix(self) -> ImatrixManifest | None:
        """Return the imatrix's manifest, if the imatrix is current."""
        given = self.plan.options.imatrix
        with suppress(PortkitError):
            found = ImatrixManifest.read(self.plan.manifest(MATRIX))
            # One from before there were fingerprints may hold paths.
            is_given = given and found.fingerprint and cached_sha256(given) == found.output.sha256
            if (is_given or found.fingerprint == self.fingerprint(MATRIX)) and self._are_unchanged(found.outputs):
                return found
        return None

    def manifest(self, outtype: str) -> Manifest | None:
        """Return the manifest of a type or of the projector, if its files are current."""
        with suppress(PortkitError):
            found = Manifest.read(self.plan.manifest(outtype))
            return found if self._is_current(found, outtype) and self._are_unchanged(found.outputs) else None
        return None

    def _is_current(self, found: Manifest, outtype: str) -> bool:
        is_model, files = outtype != PROJECTOR, self.reading.source.files
        opened = {name: digest for name, digest in found.source.files.items() if name not in self.origin.files}
        return (
            not (is_model and self.plan.is_guided(outtype) and not self.matrix())
            and found.fingerprint == self.fingerprint(outtype)
            and all(name in files and cached_sha256(files[name]) == digest for name, digest in opened.items())
            and not (self.reading.request.strict and any(each.result == NOT_RUN for each in found.checks.values()))
            and (not is_model or outtype in self.made or self._is_split_as_asked(found.outputs))
        )

    def _are_unchanged(self, outputs: list[OutputFile]) -> bool:
        return all(Folder(self.plan.folder).sha256(each.file) == each.sha256 for each in outputs)

    def _is_split_as_asked(self, outputs: list[OutputFile]) -> bool:
        most, earlier = self.plan.options.largest_file or 0, self.plan.earlier
        is_as_asked = not outputs[1:] or not earlier or earlier.largest_file == most
        return is_as_asked and max(each.size for each in outputs) <= most
