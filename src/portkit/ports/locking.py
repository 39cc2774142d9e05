"""Implements `portkit lock`, which verifies a port and records the result, and `portkit reproduce`, which checks it."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checkpoint import kind
from portkit.checkpoint.source import open_source
from portkit.checks import FAILED, NOT_RUN
from portkit.conversion.context import LockedChoices, new_context
from portkit.conversion.manifest import OutputFile
from portkit.conversion.outtypes import measures_imatrix, needs_imatrix
from portkit.conversion.port import Port
from portkit.conversion.replacing import Folder, cannot_replace_error
from portkit.conversion.target import Target, resolve_target
from portkit.errors import InputError, list_some
from portkit.events import Reporter, WithoutWarnings
from portkit.fitting.calibration_text import DEFAULT_TEXT
from portkit.gguf_file.diff import ADDED, REMOVED, changes, metadata_hashes, tensor_hashes
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.types import tensor_type
from portkit.options import Options
from portkit.pipeline import stages
from portkit.pipeline.result import Conversion
from portkit.pipeline.verifying import source_reference
from portkit.ports.lock import RECIPE_BLOCK, Lock, Measured, read_lock, recipe_block, staleness
from portkit.runtime.binaries import Runtime, open_runtime
from portkit.system import worker
from portkit.system.machine import file_sha256
from portkit.system.text import read_text
from portkit.system.workspace import move_into_place, workspace
from portkit.upstream.tree import full_commit
from portkit.verification.oracle import Oracle
from portkit.verification.reference import Reference, from_oracle
from portkit.verification.report import Report, VerificationFailed
from portkit.verification.run_checks import verify_file
from portkit.verification.tasks import vectors, vision

if TYPE_CHECKING:
    from portkit.verification import reference_jobs
else:
    reference_jobs = worker.module("portkit.verification.reference_jobs")

KL_SLACK = 1.25  # two runs of GPTQ differ by chance, once one rounding has gone the other way


@dataclass(frozen=True)
class Reproduction:
    port: str
    expected_sha256: str
    sha256: str
    differences: tuple[str, ...]
    report: Report
    checked: str = "hash"  # or "quality", for a file from GPTQ that has other bytes on this machine

    @property
    def passed(self) -> bool:
        return not self.differences and self.report.passed and self.report.complete


def lock_port(port: Port, options: Options, reporter: Reporter) -> Lock:
    if not options.overwrite:
        _require_replaceable(port)
    target, measured = resolve_target(port, options), []
    with workspace() as scratch:
        for outtype in dict.fromkeys(("f32", port.settings.outtype.lower())):
            for earlier in scratch.glob("*.gguf"):
                earlier.unlink()
            # Only a lossless file can prove a port, so the user can't loosen its threshold.
            chosen = replace(
                options, outtype=outtype, outfile=str(scratch), max_kl=None if outtype == "f32" else options.max_kl
            )
            if needs_imatrix(outtype):  # naming the text recomputes the imatrix, even if an earlier lock has one
                chosen = replace(chosen, calibration=DEFAULT_TEXT)
            if outtype != "f32" and port.settings.calibration:
                chosen = replace(chosen, calibration=port.folder / port.settings.calibration)
            context = new_context(target, chosen, reporter)
            result = stages.run(replace(context, measures_quality=True))
            measured.append(_measurements(outtype, result))
        assert result.manifest and result.report
        reporter.step("Making the oracle")
        runtime, projector = (
            open_runtime(options.runtime, reporter),
            result.projector.path if result.projector else None,
        )
        reference = source_reference(new_context(target, options, WithoutWarnings(reporter)))
        oracle = _make_oracle(reference, runtime, result.path, projector, scratch)
        oracle = oracle.model_copy(update={"max_kl": oracle.max_kl | {result.report.file_type: measured[-1].max_kl}})
        report = verify_file(result.path, runtime, from_oracle(oracle, port.name), Options(), projector=projector)
        if not report.passed:
            raise VerificationFailed(report)
        model = GgufModel.read(result.path)
        metadata, tensors = metadata_hashes(model), tensor_hashes(model)
        imatrix_file = {port.imatrix_path.name: result.imatrix.read_bytes()} if result.imatrix else {}
    lock = Lock(
        source=result.manifest.source,
        upstream_commit=result.manifest.upstream_commit,
        quantizer=result.manifest.quantizer,
        patches=result.manifest.patches,
        libraries=result.manifest.libraries,
        outtype=outtype,
        type_flags=result.manifest.type_flags,
        calibration_flags=list(port.guided(Options()).calibration_flags),
        imatrix_sha256=result.manifest.imatrix_sha256,
        plan=result.manifest.plan,
        rounding=result.manifest.rounding,
        output=result.manifest.outputs[0],
        projector=_projector(result),
        oracle_sha256=hashlib.sha256(oracle.text().encode()).hexdigest(),
        measured=measured,
        metadata=metadata,
        tensors=tensors,
    )
    texts = {port.oracle_path.name: oracle.text(), port.lock_path.name: lock.text()}
    if port.recipe.exists():
        texts[port.recipe.name] = RECIPE_BLOCK.sub(lambda _: recipe_block(lock), read_text(port.recipe))
    files = imatrix_file | {name: text.encode() for name, text in texts.items()}
    with workspace(port.folder) as folder:
        for name, data in files.items():
            (folder / name).write_bytes(data)
        move_into_place(folder, {name: name for name in files})
    return lock


def _require_replaceable(port: Port) -> None:
    """Refuse to replace a lock, oracle or imatrix that portkit didn't write, as in `conversion.replacing`."""
    folder, lock = Folder(port.folder), None
    with suppress(InputError):
        lock = Lock.read(port.lock_path)
    if port.lock_path.exists() and not lock:
        raise cannot_replace_error(folder, port.lock_path.name)
    if port.oracle_path.exists() and not (lock and _oracle_sha256(port) == lock.oracle_sha256):
        raise cannot_replace_error(folder, port.oracle_path.name)
    writes_imatrix = measures_imatrix((port.settings.outtype.lower(),), port.guided(Options()))
    if writes_imatrix and folder.sha256(port.imatrix_path.name) not in (None, lock and lock.imatrix_sha256):
        raise cannot_replace_error(folder, port.imatrix_path.name)


def _oracle_sha256(port: Port) -> str:
    """Return the oracle's sha256 with normalised line endings, because git may have changed them."""
    return hashlib.sha256(read_text(port.oracle_path).encode()).hexdigest()


def _projector(result: Conversion) -> OutputFile | None:
    return result.projector.manifest.outputs[0] if result.projector and result.projector.manifest else None


def _make_oracle(reference: Reference, runtime: Runtime, gguf: Path, projector: Path | None, scratch: Path) -> Oracle:
    """Record the source model's outputs. The GGUF only gives the kind of model, and libmtmd's image preprocessing."""
    extra = dict[str, Any]()
    assert reference.original
    if not reference.vocabulary or not reference.vocabulary.text:
        raise InputError("An oracle needs tokenizer.json. Save the tokenizer in that form beside the weights.")
    if request := vectors.plan_vectors(GgufModel.read(gguf), reference):
        outputs = reference.vectors(request)
        assert isinstance(outputs, list)  # verification has just computed them
        extra["vectors"] = request.model_copy(update={"outputs": [[float(f"{x:.5g}") for x in row] for row in outputs]})
    if projector and kind.VISION in kind.towers(reference.original.checkpoint):
        encoding = vision.encode_image(runtime, gguf, projector, scratch)
        embeddings = vision.reference_embeddings(encoding, reference)
        assert isinstance(embeddings, tuple)
        extra["image"] = vision.as_oracle(embeddings[0])
    return reference.original.run(reference_jobs.make_oracle, reference.corpus, extra)


def _measurements(outtype: str, result: Conversion) -> Measured:
    assert result.report
    figures = result.report["logits"].figures
    if "mean_kl" not in figures:
        return Measured(outtype=outtype, max_kl=figures["max_kl"], figure=result.report["logits"].figure)
    return Measured(
        outtype=outtype,
        mean_kl=float(f"{figures['mean_kl']:.2e}"),
        max_kl=figures["max_kl"],
        top1_agreement=round(figures["top1_agreement"], 4),
        perplexity=figures["perplexity"],
        source_perplexity=round(figures["reference_perplexity"], 4),
    )


def convert_locked(port: Port, lock: Lock, options: Options, folder: Path, reporter: Reporter) -> Conversion:
    """Convert the port into `folder` with its lock's source, commits and choices, unless the options name others."""
    if options.source is not None or options.subfolder:
        target = resolve_target(port, options)
    elif lock.source.repo:
        target = Target(open_source(lock.source.repo, lock.source.revision, lock.source.subfolder), port)
    elif port.settings.source:
        target = resolve_target(port, options)
    else:
        raise InputError(f"{port.name} was locked on local files. Give them with --source.")
    # A lock of format 1 names no quantizer. It used the build of the commit that was pinned then.
    quantizer = lock.quantizer.commit if lock.quantizer and lock.quantizer.commit else lock.upstream_commit
    chosen = replace(
        options,
        outtype=lock.outtype,
        outfile=str(folder),
        mmproj=lock.projector is not None,
        upstream=options.upstream or lock.upstream_commit,
        # The hash shows that it is the file that was proven, and an older portkit locked it without these checks.
        # GPTQ may give another hash, so its file is proven again.
        verify=bool(lock.rounding),
        skip_checks=() if lock.rounding else ("code", "modules", "quantization", "settings", "ternary", "tokenizer"),
    )
    keeps_levels = bool(lock.quantizer and lock.quantizer.kept_levels)
    locked = LockedChoices(lock.plan, full_commit(options.upstream or quantizer), keeps_levels)
    context = lock.apply(new_context(target, chosen, reporter), port)
    return stages.run(replace(context, locked=locked, measures_quality=True))


def reproduce_port(port: Port, options: Options, reporter: Reporter) -> Reproduction:
    lock, oracle = read_lock(port), Oracle.read(port.oracle_path)
    runtime = open_runtime(options.runtime, reporter)
    with workspace() as scratch:
        result = convert_locked(port, lock, options, scratch, reporter)
        by_quality = bool(lock.rounding) and result.sha256 != lock.output.sha256
        mismatches = [*staleness(port, lock), *(quality_differences if by_quality else differences)(lock, result)]
        projector = result.projector.path if result.projector and oracle.image else None
        report = verify_file(result.path, runtime, from_oracle(oracle, port.name), Options(), projector=projector)
    if _oracle_sha256(port) != lock.oracle_sha256:
        mismatches.append(f"oracle.json (sha256 {file_sha256(port.oracle_path)[:12]}) is not the one that was locked")
    mismatches += report.summary(FAILED, NOT_RUN).splitlines()
    checked = "quality" if by_quality else "hash"
    return Reproduction(port.name, lock.output.sha256, str(result.sha256), tuple(mismatches), report, checked)


def quality_differences(lock: Lock, result: Conversion) -> list[str]:
    """Return how a file from GPTQ differs from the lock, apart from the values of the tensors that GPTQ rounds."""
    assert lock.rounding and result.manifest
    model, rounding = GgufModel.read(result.path), result.manifest.rounding
    rounded = {name for name, (_, tensor) in model.tensors.items() if tensor_type(tensor.type).takes_gptq}
    causes = [f"the output has {result.size:,} bytes, and the lock {lock.output.size:,}"] * (
        result.size != lock.output.size
    )
    for label, names in (
        ("source files", [each.name for each in changes(lock.source.files, result.manifest.source.files)]),
        ("metadata keys", [each.name for each in changes(lock.metadata, metadata_hashes(model))]),
        ("tensors", [each.name for each in changes(lock.tensors, tensor_hashes(model)) if each.name not in rounded]),
    ):
        causes += [f"{label} that differ: {list_some(names, 6)}"] if names else []
    if not rounding or rounding.kl > KL_SLACK * lock.rounding.kl:
        now = f"is {rounding.kl:g}" if rounding else "is no better than plain rounding's"
        causes.append(f"the mean KL on the held-out text {now}, and the lock's is {lock.rounding.kl:g}")
    return causes + _projector_differences(lock, result)


def _projector_differences(lock: Lock, result: Conversion) -> list[str]:
    actual, expected = (each and each.sha256 for each in (_projector(result), lock.projector))
    return [f"the projector's sha256 is {actual}, and the lock's is {expected}"] * (actual != expected)


def differences(lock: Lock, result: Conversion) -> list[str]:
    """Return an empty list if the output's bytes match the lock, else every difference that could be the cause."""
    manifest = result.manifest
    assert manifest
    if result.sha256 == lock.output.sha256:
        return _projector_differences(lock, result)
    model = GgufModel.read(result.path)
    causes = [f"the output's sha256 is {result.sha256}, and the lock's is {lock.output.sha256}"]
    for label, locked, now in (
        ("source files", lock.source.files, manifest.source.files),
        ("metadata keys", lock.metadata, metadata_hashes(model)),
        ("tensors", lock.tensors, tensor_hashes(model)),
        ("patches", dict.fromkeys(lock.patches, ""), dict.fromkeys(manifest.patches, "")),
    ):
        changed = [
            each.name + {ADDED: " (new)", REMOVED: " (gone)"}.get(each.kind, "") for each in changes(locked, now)
        ]
        causes += [f"{label} that differ: {list_some(changed, 6)}"] if changed else []
    versions = {"llama.cpp": (lock.upstream_commit[:9], manifest.upstream_commit[:9])}
    if lock.quantizer and manifest.quantizer:
        versions["llama-quantize"] = (lock.quantizer.label, manifest.quantizer.label)
    versions |= {name: (version, manifest.libraries.get(name, "missing")) for name, version in lock.libraries.items()}
    return causes + [f"{name} is {now}, and was {locked}" for name, (locked, now) in versions.items() if locked != now]
