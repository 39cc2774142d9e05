"""The last stages: the manifest, and the move to the destination."""

import shutil
from dataclasses import replace
from pathlib import Path

from portkit.conversion.artifact import Artifact, Conversion
from portkit.conversion.destination import guard
from portkit.conversion.manifest import MATRIX_SUFFIX, SUFFIX, Manifest, Origin, OutputFile
from portkit.conversion.reading import Reading
from portkit.conversion.usage import usage
from portkit.gguf_file.header import SHARD
from portkit.intake.options import PARTS
from portkit.system import workspace
from portkit.system.machine import library_versions


def describe(reading: Reading, artifact: Artifact, origins: list[Origin]) -> Artifact:
    options = reading.options
    manifest = Manifest(
        source=origins[0],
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
        upstream_args=list(options.upstream_args),
        libraries=library_versions(),
        outputs=[OutputFile(file=each.name, size=each.scan.size, sha256=each.scan.sha256) for each in artifact.shards],
        checks=dict(sorted(artifact.checks.items())),
    )
    for path in (
        *_files(artifact),
        _manifest_path(artifact),
        *[_matrix_path(artifact)] * reading.measured_matrix,
    ):  # only now are all the names known
        guard(path, reading)
    projector = artifact.projector and describe(reading, artifact.projector, origins)
    return replace(artifact, manifest=manifest, projector=projector)


def publish(reading: Reading, artifact: Artifact) -> Conversion:
    warnings = tuple(reading.findings.warnings)
    if not artifact.manifest:
        return Conversion((), None, None, artifact.patches, warnings, None, artifact.printed)
    parts, names = [artifact, *filter(None, [artifact.projector])], dict[str, str]()
    for number, part in enumerate(parts):
        assert part.manifest
        (part.folder / f"manifest-{number}").write_text(part.manifest.text())
        names |= {shard.path.name: shard.name for shard in part.shards} | {
            f"manifest-{number}": _manifest_path(part).name
        }
    matrix = _matrix_path(artifact) if reading.measured_matrix and artifact.imatrix_sha256 else None
    if matrix and reading.options.imatrix:
        names[Path(shutil.copyfile(reading.options.imatrix, artifact.folder / "imatrix")).name] = matrix.name
    reading.reporter.step("Flushing to disk")
    workspace.publish(artifact.folder, names, entry=artifact.shards[0].name if len(names) > 2 else None)
    model, *others = (
        Conversion(_files(part), part.manifest, _manifest_path(part), part.patches, warnings, part.report)
        for part in parts
    )
    if reading.options.asked.flag(*PARTS):
        return model
    projector = others[0] if others else None
    return replace(
        model,
        projector=projector,
        imatrix=matrix,
        usage=usage(reading.checkpoint, artifact.tensors, model.path, projector.path if projector else None),
    )


def _files(artifact: Artifact) -> tuple[Path, ...]:
    return tuple(artifact.destination.with_name(shard.name) for shard in artifact.shards)


def _matrix_path(artifact: Artifact) -> Path:
    return Path(str(_manifest_path(artifact)).removesuffix(SUFFIX).removesuffix(".gguf") + MATRIX_SUFFIX)


def _manifest_path(artifact: Artifact) -> Path:
    first, *others = _files(artifact)
    whole = f"{match[1]}.gguf" if others and (match := SHARD.fullmatch(first.name)) else first.name
    return first.with_name(whole + SUFFIX)
