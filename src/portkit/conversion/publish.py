"""The last stages: the manifest, and the move to the destination."""

import math
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from portkit.conversion.artifact import Artifact, Conversion
from portkit.conversion.destination import guard
from portkit.conversion.manifest import MATRIX_SUFFIX, QUALITIES, SUFFIX, Manifest, Origin, OutputFile
from portkit.conversion.reading import Reading
from portkit.conversion.usage import usage
from portkit.errors import InputError, some
from portkit.gguf_file.header import SHARD
from portkit.intake.options import PARTS
from portkit.system import workspace
from portkit.system.machine import file_sha256, library_versions


def describe(reading: Reading, artifact: Artifact, origins: list[Origin]) -> Artifact:
    options, figures = reading.options, artifact.report["logits"].figures if artifact.report else {}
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
        quality={key: float(f"{figures[key]:.7g}") for key in QUALITIES if math.isfinite(figures.get(key, math.nan))},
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
    if not artifact.manifest:
        return Conversion((), None, None, artifact.patches, tuple(reading.findings.warnings), None, artifact.printed)
    parts, names = [artifact, *filter(None, [artifact.projector])], dict[str, str]()
    for number, part in enumerate(parts):
        assert part.manifest
        (part.folder / f"manifest-{number}").write_bytes(part.manifest.text().encode())
        names |= {shard.path.name: shard.name for shard in part.shards} | {
            f"manifest-{number}": _manifest_path(part).name
        }
    matrix = _matrix_path(artifact) if reading.measured_matrix and artifact.imatrix_sha256 else None
    if matrix and reading.options.imatrix:
        names[Path(shutil.copyfile(reading.options.imatrix, artifact.folder / "imatrix")).name] = matrix.name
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
    projector = others[0] if others else None
    return replace(
        model,
        projector=projector,
        imatrix=matrix,
        usage=usage(reading.checkpoint, artifact.tensors, model.path, projector.path if projector else None),
    )


def _superseded(reading: Reading, artifact: Artifact) -> list[Path]:
    """An older output of this name that was split otherwise. Only what its manifest vouches for may be removed."""
    manifest, listed, new = _manifest_path(artifact), dict[str, OutputFile](), set(_files(artifact))
    stem = manifest.name.removesuffix(SUFFIX).removesuffix(".gguf")
    alike = re.compile(rf"{re.escape(manifest.name.removesuffix(SUFFIX))}|{re.escape(stem)}-\d{{5}}-of-\d{{5}}\.gguf")
    older = sorted(path for path in manifest.parent.iterdir() if alike.fullmatch(path.name) and path not in new)
    with suppress(InputError):
        listed = {each.file: each for each in Manifest.read(manifest).outputs} if older else {}

    def is_listed(path: Path) -> bool:
        each = listed.get(path.name)
        return bool(each and path.is_file() and each.size == path.stat().st_size and each.sha256 == file_sha256(path))

    found = set(filter(is_listed, older))
    if others := [path.name for path in older if path not in found]:
        reading.findings.warn(f"Left beside the output, and no part of it: {some(others)}. Remove what is stale.")
    return sorted(found)


def _files(artifact: Artifact) -> tuple[Path, ...]:
    return tuple(artifact.destination.with_name(shard.name) for shard in artifact.shards)


def _matrix_path(artifact: Artifact) -> Path:
    return Path(str(_manifest_path(artifact)).removesuffix(SUFFIX).removesuffix(".gguf") + MATRIX_SUFFIX)


def _manifest_path(artifact: Artifact) -> Path:
    first, *others = _files(artifact)
    whole = f"{match[1]}.gguf" if others and (match := SHARD.fullmatch(first.name)) else first.name
    return first.with_name(whole + SUFFIX)
