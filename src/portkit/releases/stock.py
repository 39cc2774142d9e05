"""Which of a release's files are there, whole, proven, and made from this source in this way."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from portkit.checkpoint.source import Source
from portkit.conversion.hashing import Input, hashing
from portkit.conversion.manifest import Manifest, Origin, OutputFile
from portkit.conversion.reading import Reading
from portkit.errors import PortkitError
from portkit.findings import NOT_RUN
from portkit.releases.jobs import calibration_hash
from portkit.releases.plan import MATRIX, PROJECTOR, Plan
from portkit.releases.record import Matrix
from portkit.releases.terms import Terms
from portkit.system.machine import file_sha256, library_versions


@dataclass
class Stock:
    plan: Plan
    reading: Reading
    origin: Origin
    terms: Terms
    failed: dict[str, str] = field(default_factory=dict)
    made: list[str] = field(default_factory=list)
    _whole: set[OutputFile] = field(default_factory=set)

    @property
    def inputs(self) -> list[Path]:
        options = self.plan.options
        given = (options.calibration, options.imatrix, self.reading.options.wrapper)
        return [*self.reading.inputs[0].files.values(), *(path for path in given if path)]

    def matrix(self) -> Matrix | None:
        plan = self.plan
        with suppress(PortkitError):
            found = Matrix.read(plan.manifest(MATRIX))
            if plan.options.imatrix:
                alike = found.output.sha256 == file_sha256(plan.options.imatrix)
            else:
                wanted = (self.origin, self.reading.commit, calibration_hash(plan))
                alike = (found.source, found.upstream_commit, found.calibration_sha256) == wanted
            return found if alike and self._are_whole([found.output]) else None
        return None

    def manifest(self, outtype: str) -> Manifest | None:
        with suppress(PortkitError):
            found = Manifest.read(self.plan.manifest(outtype))
            return found if self._is_current(found, outtype) and self._are_whole(found.outputs) else None
        return None

    def _is_current(self, found: Manifest, outtype: str) -> bool:
        plan, is_model = self.plan, outtype != PROJECTOR
        options, matrix = plan.options_for(outtype), self.matrix() if is_model and plan.is_guided(outtype) else None
        choices = {
            "source": self.origin,
            "upstream_commit": self.reading.commit,
            "outtype": outtype if is_model else "f16",
            "imatrix_sha256": matrix and matrix.output.sha256,
            "type_flags": list(options.type_flags),
            "model_name": options.model_name,
            "pre_tokenizer": options.pre_tokenizer,
            "skipped_checks": sorted(options.skip_checks),
            "without": [],
            "adapter": None,
        }
        proof = found.checks.get("tensors" if is_model else "projector")
        return (
            all(getattr(found, key) == value for key, value in choices.items())
            and (bool(matrix) or not is_model or not plan.is_guided(outtype))
            and found.libraries.get("portkit") == library_versions()["portkit"]
            and bool(proof and (proof.result != NOT_RUN or "--verify" not in proof.reason))
            and not (self.reading.request.strict and any(each.result == NOT_RUN for each in found.checks.values()))
            and (not is_model or outtype in self.made or self._is_split_alike(found.outputs))
            and not (options.wrapper and options.wrapper.stat().st_mtime > plan.manifest(outtype).stat().st_mtime)
        )

    def _are_whole(self, outputs: list[OutputFile]) -> bool:
        wanted = {each.file: each.sha256 for each in outputs if each not in self._whole}
        with suppress(OSError), hashing(Input(Source(()), {name: self.plan.folder / name for name in wanted})) as found:
            self._whole.update(outputs if found.origin().files == wanted else ())
        return self._whole.issuperset(outputs)

    def _is_split_alike(self, outputs: list[OutputFile]) -> bool:
        most, earlier = self.plan.options.largest_file or 0, self.plan.earlier
        is_as_asked = not outputs[1:] or not earlier or earlier.largest_file == most
        return is_as_asked and max(each.size for each in outputs) <= most
