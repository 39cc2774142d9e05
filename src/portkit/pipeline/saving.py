"""Writes a conversion's manifest, and moves its files to their destination."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from portkit.checkpoint.privacy import public_arguments, public_message
from portkit.checks import Check
from portkit.conversion import projector, write
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.destination import as_template, check_destination
from portkit.conversion.manifest import IMATRIX_SUFFIX, SUFFIX, ImatrixManifest, Manifest, Origin, OutputFile
from portkit.conversion.outtypes import IMATRIX, measures_imatrix
from portkit.conversion.replacing import Folder, require_replaceable, unchanged_outputs
from portkit.errors import ConversionError, list_some
from portkit.fitting.calibration_text import DEFAULT_TEXT
from portkit.gguf_file.header import is_shard_of, whole_name
from portkit.gguf_file.imatrix import ImatrixFile
from portkit.gguf_file.model import GgufModel
from portkit.inference.usage import usage
from portkit.pipeline.modelfile import require_own_modelfile, write_modelfile
from portkit.pipeline.result import Conversion
from portkit.system.files import real_path
from portkit.system.hashes import cached_sha256
from portkit.system.machine import file_sha256, library_versions
from portkit.system.workspace import move_into_place
from portkit.upstream.flags import PARTS
from portkit.verification.report import Report


def check_names(context: ConversionContext, output: Artifact) -> None:
    """Refuse, before converting, to overwrite a file that may not be replaced. Saving checks again."""
    if context.options.overwrite or "dry_run" in context.flags:
        return
    folder, origins = Folder(output.destination.parent), partial(context.origins, as_stated=True)
    if context.options.modelfile:
        require_own_modelfile(folder)
    for ctx, part in [(context, output), *([projector.for_model(context, output)] if output.has_projector else [])]:
        whole = part.destination.name
        names = [whole]
        if (part.template or ctx.flags.first("split_max_tensors", "split_max_size")) and not ctx.target.is_gguf:
            prefix = (part.template or as_template(whole)).partition("{")[0].removesuffix(".gguf").lower()
            if not any(name.lower().startswith(prefix) and ".gguf" in name for name in folder.names):
                continue  # no name can clash, so skip asking the converter for the names
            names = write.planned_names(ctx, part) or names
            whole = whole_name(names[0]) if part.template else whole
        require_replaceable(folder, whole, names, origins=origins, named_by_user=part.named_by_user)
    if output.outtype != IMATRIX and measures_imatrix((output.outtype,), context.options):
        name = _imatrix_name(output.destination.name)
        require_replaceable(folder, name, [name], origins=origins)


def _require_replaceable(context: ConversionContext, output: Artifact, whole: str, names: list[str]) -> None:
    if not context.options.overwrite:
        origins = None if output.fingerprint else context.origins  # a release has checked its folder's sources itself
        named = output.named_by_user
        require_replaceable(Folder(output.destination.parent), whole, names, origins=origins, named_by_user=named)


def _stage_imatrix(context: ConversionContext, output: Artifact, name: str) -> dict[str, str]:
    """Put the context's imatrix and its manifest in the output's workspace, and return {staged name: final name}."""
    assert context.options.imatrix
    origins, text = context.origins(), context.options.calibration or DEFAULT_TEXT
    copy = ImatrixFile.read(context.options.imatrix).copy_without_paths(output.folder / "imatrix")
    manifest = ImatrixManifest(
        source=origins[0],
        adapter=origins[1] if origins[1:] else None,
        upstream_commit=context.commit,
        calibration_sha256=file_sha256(text) if context.measured_imatrix else None,
        output=OutputFile.of(copy, name),
        fingerprint=output.fingerprint,
    )
    (output.folder / "manifest").write_bytes(manifest.text().encode())
    return {copy.name: name, "manifest": name + SUFFIX}


def save_imatrix(context: ConversionContext, output: Artifact) -> Conversion:
    """Move the imatrix into place, when it is itself the requested output."""
    path = output.destination
    _require_replaceable(context, output, path.name, [path.name])
    move_into_place(output.folder, _stage_imatrix(context, output, path.name))
    return Conversion((path,), None, None, (), tuple(context.findings.warnings), imatrix=path)


def with_manifest(context: ConversionContext, artifact: Artifact, origins: list[Origin]) -> Artifact:
    """Return the artifact, and its projector, with their manifests."""
    options = context.options
    files, sources = context.source.files, [each.source for each in context.inputs]
    hashes = {name: cached_sha256(files[name]) for name in files.keys() & artifact.opened - origins[0].files.keys()}
    checks = {
        name: Check(name, each.status, detail=public_message(each.reason, sources))
        for name, each in artifact.checks.items()
    }
    chat = context.source.chat_changes
    manifest = Manifest(
        source=origins[0].model_copy(update={"files": dict(sorted((origins[0].files | hashes).items()))}),
        adapter=origins[1] if origins[1:] else None,
        imatrix_sha256=artifact.imatrix_sha256,
        upstream_commit=context.commit,
        quantizer=artifact.quantizer,
        patches=list(artifact.patches),
        without=sorted(options.without),
        skipped_checks=sorted(options.skip_checks),
        outtype=artifact.outtype,
        type_flags=list(options.type_flags) if artifact.quantizer else [],
        plan=artifact.plan,
        memory=artifact.memory,
        context=options.context,
        rounding=artifact.rounding,
        model_name=options.model_name,
        architecture=options.architecture,
        pre_tokenizer=options.pre_tokenizer,
        license=options.license,
        chat_template_sha256=chat.template and hashlib.sha256(chat.template.encode()).hexdigest(),
        added_stops=list(chat.stops),
        upstream_args=public_arguments(options.upstream_args),
        libraries=library_versions(),
        outputs=[OutputFile(file=each.name, size=each.scan.size, sha256=each.scan.sha256) for each in artifact.shards],
        verdict=artifact.verdict,
        checks=dict(sorted(checks.items())),
        quality=artifact.quality,
        fingerprint=artifact.fingerprint,
    )
    for path in (
        *_files(artifact),
        _manifest_path(artifact),
        *[_imatrix_path(artifact)] * context.measured_imatrix,
    ):  # only now are all the names known
        check_destination(path, context)
    tower = artifact.projector and with_manifest(context, artifact.projector, origins)
    return replace(artifact, manifest=manifest, projector=tower)


def save(context: ConversionContext, artifact: Artifact, report: Report | None) -> Conversion:
    """Move a model's files into place as one set, with its manifest, its projector and a measured imatrix."""
    if context.largest_file and max(shard.scan.size for shard in artifact.shards) > context.largest_file:
        raise ConversionError("A shard came out larger than a file may be. Raise --split-max-size.")
    parts, names = [artifact, *filter(None, [artifact.projector])], dict[str, str]()
    for number, part in enumerate(parts):
        assert part.manifest
        _require_replaceable(context, part, _whole_name(part), [shard.name for shard in part.shards])
        (part.folder / f"manifest-{number}").write_bytes(part.manifest.text().encode())
        names |= {shard.path.name: shard.name for shard in part.shards} | {
            f"manifest-{number}": _manifest_path(part).name
        }
    imatrix_path = _imatrix_path(artifact) if context.measured_imatrix and artifact.imatrix_sha256 else None
    if imatrix_path:
        _require_replaceable(context, replace(artifact, named_by_user=False), imatrix_path.name, [imatrix_path.name])
        names |= _stage_imatrix(context, artifact, imatrix_path.name)
    superseded = [path for part in parts for path in _superseded_files(context, part)]
    context.reporter.step("Flushing to disk")
    move_into_place(artifact.folder, names, entry=artifact.shards[0].name if len(names) > 2 else None)
    for path in superseded:
        path.unlink(missing_ok=True)
    warnings = tuple(context.findings.warnings)
    model, *others = (
        Conversion(_files(part), part.manifest, _manifest_path(part), part.patches, warnings) for part in parts
    )
    model = replace(model, report=report)
    if context.flags.first(*PARTS):
        return model
    tower, written = others[0] if others else None, GgufModel.read(model.path)
    modelfile = write_modelfile(context, written, tower.path if tower else None) if context.options.modelfile else None
    return replace(
        model,
        warnings=tuple(context.findings.warnings),
        projector=tower,
        imatrix=imatrix_path,
        modelfile=modelfile,
        usage=usage(context.checkpoint, written, model.path, tower.path if tower else None, context.options.context),
    )


def _superseded_files(context: ConversionContext, artifact: Artifact) -> list[Path]:
    """Return the files of an older, differently split output of this name, if they still match its manifest."""
    folder, whole = Folder(artifact.destination.parent), _whole_name(artifact)
    older = {name for name in folder.names if name == whole or is_shard_of(name, whole)}
    older -= {shard.name for shard in artifact.shards}
    inputs = [path for each in context.inputs for path in each.files.values()]
    older = {
        name for name in older if not any(real_path(folder.path(name)) == real_path(path) for path in inputs)
    }  # as when shards are joined
    unchanged = older.intersection(unchanged_outputs(folder, whole) if older else ())
    if others := sorted(older - unchanged):
        context.findings.warn(f"Left beside the output, and no part of it: {list_some(others)}. Remove what is stale.")
    return sorted(map(folder.path, unchanged))


def _files(artifact: Artifact) -> tuple[Path, ...]:
    return tuple(artifact.destination.with_name(shard.name) for shard in artifact.shards)


def _imatrix_name(whole: str) -> str:
    return whole.removesuffix(".gguf") + IMATRIX_SUFFIX


def _imatrix_path(artifact: Artifact) -> Path:
    return artifact.destination.with_name(_imatrix_name(_whole_name(artifact)))


def _whole_name(artifact: Artifact) -> str:
    return whole_name(artifact.shards[0].name) if artifact.shards[1:] else artifact.shards[0].name


def _manifest_path(artifact: Artifact) -> Path:
    return artifact.destination.with_name(_whole_name(artifact) + SUFFIX)
