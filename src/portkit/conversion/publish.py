"""The last stages: the manifest, and the move to the destination."""

import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint.privacy import public_arguments, public_message
from portkit.conversion import projector, write
from portkit.conversion.artifact import Artifact, Conversion
from portkit.conversion.destination import as_template, guard
from portkit.conversion.manifest import MATRIX_SUFFIX, QUALITIES, SUFFIX, ImatrixManifest, Manifest, Origin, OutputFile
from portkit.conversion.outtypes import measures_matrix
from portkit.conversion.reading import Reading
from portkit.conversion.replacing import Folder, require_replaceable, unchanged_outputs
from portkit.conversion.usage import usage
from portkit.errors import some
from portkit.fitting.text import DEFAULT
from portkit.gguf_file.header import is_shard_of, whole_name
from portkit.intake.options import PARTS
from portkit.system import workspace
from portkit.system.hashes import cached_sha256
from portkit.system.machine import file_sha256, library_versions


def check_names(reading: Reading, model: Artifact, has_projector: bool, origins: Callable[[], list[Origin]]) -> None:
    """Refuse, before the long work, to write over a file that may not be replaced. `publish` checks again."""
    options, folder = reading.options, Folder(model.destination.parent)
    if options.overwrite or "dry_run" in options.asked:
        return
    for context, part in [(reading, model), *([projector.for_model(reading, model)] if has_projector else [])]:
        whole, may_split = part.destination.name, context.options.asked.flag("split_max_tensors", "split_max_size")
        names = [whole]
        if part.template or may_split:
            start = (part.template or as_template(whole)).partition("{")[0].removesuffix(".gguf").lower()
            if not any(name.lower().startswith(start) and ".gguf" in name for name in folder.names):
                continue  # so asking upstream for the names is not worth its time
            names = write.planned_names(context, part) or names
            whole = whole_name(names[0]) if part.template else whole
        require_replaceable(folder, whole, names, origins=origins, named_by_user=part.named_by_user)
    if measures_matrix(reading.request.outtypes, options):
        name = _imatrix_name(model.destination.name)
        require_replaceable(folder, name, [name], origins=origins)


def imatrix_manifest(reading: Reading, path: Path, name: str, origins: list[Origin], given: bool = False) -> str:
    """Return the text of the manifest for the imatrix at `path`, which is to be called `name`."""
    return ImatrixManifest(
        source=origins[0],
        adapter=origins[1] if origins[1:] else None,
        upstream_commit=reading.commit,
        calibration_sha256=None if given else file_sha256(reading.options.calibration or DEFAULT),
        output=OutputFile.of(path, name),
        fingerprint=reading.fingerprint,
    ).text()


def describe(reading: Reading, artifact: Artifact, origins: list[Origin]) -> Artifact:
    options, figures = reading.options, artifact.report["logits"].figures if artifact.report else {}
    files, sources = reading.source.files, [each.source for each in reading.inputs]
    others = {name: cached_sha256(files[name]) for name in files.keys() & artifact.opened - origins[0].files.keys()}
    checks = {
        name: replace(each, reason=public_message(each.reason, sources)) for name, each in artifact.checks.items()
    }
    manifest = Manifest(
        source=origins[0].model_copy(update={"files": dict(sorted((origins[0].files | others).items()))}),
        adapter=origins[1] if origins[1:] else None,
        imatrix_sha256=artifact.imatrix_sha256,
        upstream_commit=reading.commit,
        quantizer=artifact.quantizer,
        patches=list(artifact.patches),
        without=sorted(options.without),
        skipped_checks=sorted(options.skip_checks),
        outtype=artifact.outtype,
        type_flags=list(options.type_flags) if artifact.quantizer else [],
        plan=artifact.plan,
        model_name=options.model_name,
        pre_tokenizer=options.pre_tokenizer,
        upstream_args=public_arguments(options.upstream_args),
        libraries=library_versions(),
        outputs=[OutputFile(file=each.name, size=each.scan.size, sha256=each.scan.sha256) for each in artifact.shards],
        checks=dict(sorted(checks.items())),
        quality={key: float(f"{figures[key]:.7g}") for key in QUALITIES if math.isfinite(figures.get(key, math.nan))},
        fingerprint=reading.fingerprint,
    )
    for path in (
        *_files(artifact),
        _manifest_path(artifact),
        *[_matrix_path(artifact)] * reading.measured_matrix,
    ):  # only now are all the names known
        guard(path, reading)
    tower = artifact.projector and describe(reading, artifact.projector, origins)
    return replace(artifact, manifest=manifest, projector=tower)


def publish(reading: Reading, artifact: Artifact) -> Conversion:
    if not artifact.manifest:
        return Conversion((), None, None, artifact.patches, tuple(reading.findings.warnings), None, artifact.printed)
    parts, names = [artifact, *filter(None, [artifact.projector])], dict[str, str]()
    origins = [artifact.manifest.source, *filter(None, [artifact.manifest.adapter])]

    def require(whole: str, files: list[str], named_by_user: bool = False) -> None:
        if not reading.options.overwrite:
            same_source = None if reading.fingerprint else lambda: origins
            folder = Folder(artifact.destination.parent)
            require_replaceable(folder, whole, files, origins=same_source, named_by_user=named_by_user)

    for number, part in enumerate(parts):
        assert part.manifest
        require(_whole_name(part), [shard.name for shard in part.shards], part.named_by_user)
        (part.folder / f"manifest-{number}").write_bytes(part.manifest.text().encode())
        names |= {shard.path.name: shard.name for shard in part.shards} | {
            f"manifest-{number}": _manifest_path(part).name
        }
    matrix = _matrix_path(artifact) if reading.measured_matrix and artifact.imatrix_sha256 else None
    if matrix and reading.options.imatrix:
        require(matrix.name, [matrix.name])
        copy = Path(shutil.copyfile(reading.options.imatrix, artifact.folder / "imatrix"))
        (artifact.folder / "manifest").write_bytes(imatrix_manifest(reading, copy, matrix.name, origins).encode())
        names |= {copy.name: matrix.name, "manifest": matrix.name + SUFFIX}
    superseded = [path for part in parts for path in _superseded(reading, part)]
    reading.reporter.step("Flushing to disk")
    workspace.publish(artifact.folder, names, entry=artifact.shards[0].name if len(names) > 2 else None)
    for path in superseded:
        path.unlink(missing_ok=True)
    warnings = tuple(reading.findings.warnings)
    model, *others = (
        Conversion(_files(part), part.manifest, _manifest_path(part), part.patches, warnings, part.report)
        for part in parts
    )
    if reading.options.asked.flag(*PARTS):
        return model
    tower = others[0] if others else None
    return replace(
        model,
        projector=tower,
        imatrix=matrix,
        usage=usage(reading.checkpoint, artifact.tensors, model.path, tower.path if tower else None),
    )


def _superseded(reading: Reading, artifact: Artifact) -> list[Path]:
    """Return the files of an older output of this name that was split otherwise, if its manifest vouches for them."""
    folder, whole = Folder(artifact.destination.parent), _whole_name(artifact)
    older = {name for name in folder.names if name == whole or is_shard_of(name, whole)}
    older -= {shard.name for shard in artifact.shards}
    ours = older.intersection(unchanged_outputs(folder, whole) if older else ())
    if others := sorted(older - ours):
        reading.findings.warn(f"Left beside the output, and no part of it: {some(others)}. Remove what is stale.")
    return sorted(map(folder.path, ours))


def _files(artifact: Artifact) -> tuple[Path, ...]:
    return tuple(artifact.destination.with_name(shard.name) for shard in artifact.shards)


def _imatrix_name(whole: str) -> str:
    return whole.removesuffix(".gguf") + MATRIX_SUFFIX


def _matrix_path(artifact: Artifact) -> Path:
    return artifact.destination.with_name(_imatrix_name(_whole_name(artifact)))


def _whole_name(artifact: Artifact) -> str:
    return whole_name(artifact.shards[0].name) if artifact.shards[1:] else artifact.shards[0].name


def _manifest_path(artifact: Artifact) -> Path:
    return artifact.destination.with_name(_whole_name(artifact) + SUFFIX)
