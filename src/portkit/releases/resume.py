"""Decides which of a release's files are up to date, so that a later run can resume without rebuilding them."""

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
from portkit.options import AdapterOptions, Options, SourceOptions
from portkit.releases.plan import ReleasePlan
from portkit.runtime.binaries import Runtime
from portkit.system.fingerprint import fingerprint
from portkit.system.hashes import cached_sha256


@dataclass
class ReleaseState:
    plan: ReleasePlan
    context: ConversionContext
    origins: list[Origin]  # the source, and any adapter that is merged into it
    runtime: Runtime | None  # that proves the files
    failed: dict[str, str] = field(default_factory=dict)
    made: list[str] = field(default_factory=list)

    @property
    def origin(self) -> Origin:
        return self.origins[0]

    @property
    def inputs(self) -> list[Path]:
        options = self.plan.options
        given = (options.calibration, options.imatrix, self.context.options.wrapper)
        return [
            *(path for each in self.context.inputs for path in each.files.values()),
            *(path for path in given if path),
        ]

    def options_for(self, outtype: str) -> Options:
        """Return an output's options, with the imatrix and the calibration text only if that output uses them."""
        plan = self.plan
        options = replace(plan.options_for(outtype), model_name=self.context.options.model_name)
        if outtype == IMATRIX:
            return replace(options, rounding=None)
        imatrix = plan.path(IMATRIX) if outtype != PROJECTOR and plan.uses_imatrix(outtype) else None
        runs_text = imatrix and (is_size(outtype) or options.uses_gptq)
        return replace(options if runs_text else options.without_calibration(), imatrix=imatrix)

    def fingerprint(self, outtype: str) -> str:
        """Return the fingerprint of everything that goes into a type, the projector or the imatrix."""
        if outtype == IMATRIX and self.plan.options.imatrix:
            return fingerprint(self.plan.options.imatrix)
        # None of these changes a file's bytes, and `origins` already identify the inputs by their hashes.
        places = (*fields(SourceOptions), *fields(AdapterOptions))
        neutral: dict[str, Any] = {each.name: each.default for each in places} | {"merge_lora": None}
        options = replace(self.options_for(outtype), mmproj=True, overwrite=False, strict=False, **neutral)
        port = (self.plan.target.name, wrapper_files(options.wrapper))
        return fingerprint(self.origins, self.context.commit, options, port, self.runtime and self.runtime.binaries)

    def imatrix_manifest(self) -> ImatrixManifest | None:
        """Return the imatrix's manifest, if the imatrix is current."""
        given = self.plan.options.imatrix
        with suppress(PortkitError):
            stored = ImatrixManifest.read(self.plan.manifest(IMATRIX))
            # An older manifest, without a fingerprint, may contain local paths, so it is never reused.
            is_given = given and stored.fingerprint and cached_sha256(given) == stored.output.sha256
            if (is_given or stored.fingerprint == self.fingerprint(IMATRIX)) and self._are_unchanged(stored.outputs):
                return stored
        return None

    def manifest(self, outtype: str) -> Manifest | None:
        """Return the manifest of a type or of the projector, if its files are current."""
        with suppress(PortkitError):
            stored = Manifest.read(self.plan.manifest(outtype))
            return stored if self._is_current(stored, outtype) and self._are_unchanged(stored.outputs) else None
        return None

    def _is_current(self, manifest: Manifest, outtype: str) -> bool:
        is_model, files = outtype != PROJECTOR, self.context.source.files
        extra_files = {name: digest for name, digest in manifest.source.files.items() if name not in self.origin.files}
        return (
            not (is_model and self.plan.uses_imatrix(outtype) and not self.imatrix_manifest())
            and manifest.fingerprint == self.fingerprint(outtype)
            and all(name in files and cached_sha256(files[name]) == digest for name, digest in extra_files.items())
            and not (self.plan.options.strict and any(each.result == NOT_RUN for each in manifest.checks.values()))
            and (not is_model or outtype in self.made or self._matches_split_size(manifest.outputs))
        )

    def _are_unchanged(self, outputs: list[OutputFile]) -> bool:
        return all(Folder(self.plan.folder).sha256(each.file) == each.sha256 for each in outputs)

    def _matches_split_size(self, outputs: list[OutputFile]) -> bool:
        limit, earlier = self.plan.largest_file, self.plan.earlier
        same_limit = not outputs[1:] or not earlier or earlier.largest_file == limit
        return same_limit and max(each.size for each in outputs) <= limit
