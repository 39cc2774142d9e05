"""From a checkpoint that has been read to a published file."""

import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from portkit import worker
from portkit.checkpoint import Checkpoint
from portkit.checkpoint.quantization import lossless_type, quantized_modules
from portkit.checkpoint.stage import stage, stage_adapter
from portkit.conversion import destination, quantize
from portkit.conversion.hashing import Input, hashing
from portkit.conversion.manifest import SUFFIX, Manifest, Origin, OutputFile
from portkit.conversion.write import run_upstream
from portkit.errors import ConversionError, size
from portkit.findings import Findings
from portkit.gguf_file.header import SHARD
from portkit.gguf_file.scan import Scan, scan
from portkit.intake.options import Options
from portkit.patching.registry import all_patches, select
from portkit.system.machine import file_sha256, library_versions
from portkit.system.workspace import publish, workspace
from portkit.upstream.quirks import harmless_name
from portkit.upstream.runtime import open_runtime
from portkit.verification.report import Report
from portkit.wrappers.job import PART, Job


@dataclass(frozen=True)
class Conversion:
    """What was written. After upstream's --dry-run, nothing: `printed` then holds its plan."""

    files: tuple[Path, ...]
    manifest: Manifest | None
    manifest_path: Path | None
    patches: tuple[str, ...]
    warnings: tuple[str, ...]
    report: Report | None = None
    printed: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        """The file to load: the first, if the output is split."""
        return self.files[0]

    @property
    def size(self) -> int:
        return sum(output.size for output in self.manifest.outputs) if self.manifest else 0

    @property
    def sha256(self) -> str | None:
        return self.manifest.outputs[0].sha256 if self.manifest else None


@dataclass(frozen=True)
class Request:
    checkpoint: Checkpoint
    options: Options
    findings: Findings
    commit: str
    tree: Path
    name: str | None  # from the port or the hub id, never from a path
    file_stem: str
    inputs: tuple[Input, ...]  # the source's files, and then the adapter's
    prove: Callable[[Path], Report] | None = None


def make_job(checkpoint: Checkpoint, options: Options, name: str | None, scratch: Path, outfile: Path) -> Job:
    """Stage the checkpoint and select its patches."""
    # Upstream makes the model's name out of the folder's, so the folder gets one that doesn't depend on any path.
    name = re.sub(r"[^\w.-]|^\.", "-", name or _plain_name(checkpoint), flags=re.ASCII)[:200]
    folder = stage(checkpoint, scratch / "model" / name, options.trust_remote_code)
    if checkpoint.adapter:
        arguments = [str(stage_adapter(checkpoint.adapter, scratch / "adapter" / name)), f"--base={folder}"]
    else:
        arguments = [checkpoint.source.label if options.has("--remote") else str(folder)]
        arguments += [f"--model-name={options.model_name}"] if options.model_name else []
    arguments += [*options.upstream_args, f"--outtype={options.outtype}", f"--outfile={outfile}"]
    patches = select(all_patches(options.wrapper), checkpoint, options.without)
    return Job(
        checkpoint,
        folder,
        tuple(arguments),
        tuple(patch.name for patch in patches),
        options.wrapper,
        options.skip_checks,
        options.pre_tokenizer,
        options.trust_remote_code,
        plan_only=options.has("--dry-run"),
    )


def _plain_name(checkpoint: Checkpoint) -> str:
    strips = checkpoint.vocabulary is not None and any(token["rstrip"] for token in checkpoint.vocabulary.added)
    return harmless_name(checkpoint.model_type, strips) or "model"


def run(request: Request) -> Conversion:
    options, findings, checkpoint = request.options, request.findings, request.checkpoint
    outtype = options.outtype or "auto"
    two_steps = outtype not in quantize.CONVERTER_TYPES
    target = destination.destination(options.outfile, _default_name(request))
    if outtype != "auto" and (two_steps or options.outfile):
        target = target.with_name(destination.fill_template(target.name, outtype))
    protected = _protected(request)
    destination.guard(target, protected, request.tree)
    _warn_if_quantized_again(checkpoint, outtype, findings)
    runtime = open_runtime(options.runtime, findings.reporter) if two_steps and not options.has("--dry-run") else None
    destination.prepare_folder(target.parent)

    with ExitStack() as stack:
        scratch, folder = stack.enter_context(workspace()), stack.enter_context(workspace(target.parent))
        hashes = [stack.enter_context(hashing(each)) for each in request.inputs]
        first = replace(options, outtype=lossless_type(checkpoint) if two_steps else outtype)
        written = "lossless.gguf" if two_steps else destination.as_template(target.name)
        job = make_job(checkpoint, first, request.name, scratch, folder / written)
        job = replace(job, then_bits=quantize.most_bits(outtype) if two_steps else 0)
        findings.reporter.step("Checking the checkpoint and starting llama.cpp's converter")
        outcome = run_upstream(job, request.tree, findings, last=options.single_use and not request.prove)
        parts, scans = [file.path for file in outcome.plan], list(outcome.scans)
        if not scans:
            planned = [f"{file.path.name.removesuffix(PART)}: {len(file.tensors)} tensors, about {size(file.size())}"
                       for file in outcome.plan]  # fmt: skip
            return Conversion(
                (), None, None, outcome.fired, tuple(findings.warnings), None, (*outcome.printed, *planned)
            )
        _check_values(scans, checkpoint, findings)
        # A copy, so that the hash is that of what the quantizer read.
        imatrix = Path(shutil.copyfile(options.imatrix, scratch / "imatrix")) if options.imatrix else None
        if runtime:
            parts = quantize.quantize(runtime, parts, folder / target.name, outtype, imatrix)
            scans = [scan(part) for part in parts]
            _check_values(scans, checkpoint, findings)
        findings.reporter.step("Hashing the source")
        origins = [each.origin() for each in hashes]
        report = (
            request.prove(quantize.link_finished(parts, stack.enter_context(workspace()))) if request.prove else None
        )

        _check_stored(parts, scans, report)
        names = {part.name: part.name.removesuffix(PART) for part in parts}
        files = tuple(target.parent / name for name in names.values())
        manifest = _manifest(request, origins, imatrix, outcome.fired, files, scans)
        whole = f"{match[1]}.gguf" if files[1:] and (match := SHARD.fullmatch(files[0].name)) else files[0].name
        for path in (*files, target.with_name(whole + SUFFIX)):
            destination.guard(path, protected, request.tree)
        (folder / "manifest").write_text(manifest.text())
        findings.reporter.step("Flushing to disk")
        publish(folder, names | {"manifest": whole + SUFFIX}, entry=files[0].name if whole != files[0].name else None)
    return Conversion(
        files, manifest, target.with_name(whole + SUFFIX), outcome.fired, tuple(findings.warnings), report
    )


def _protected(request: Request) -> list[Path]:
    """The files that are read, and everything else in their folders but our own outputs."""
    paths = [request.options.imatrix] if request.options.imatrix else []
    for each in request.inputs:
        paths += each.files.values()
        if folder := each.source.folder:
            paths += [folder / name for name in each.source.names if not name.endswith((".gguf", SUFFIX))]
    return paths


def _warn_if_quantized_again(checkpoint: Checkpoint, outtype: str, findings: Findings) -> None:
    if outtype in ("auto", "f32", "f16", "bf16"):
        return
    schemes = {module.scheme for module in quantized_modules(checkpoint).values()}
    if outtype in quantize.CONVERTER_TYPES:
        schemes.discard("NVFP4")  # the converter keeps those weights as they are
    if schemes:
        findings.warn(
            f"This checkpoint is already quantized, and {outtype} quantizes it again, which adds error. "
            "For the best result, convert the original weights."
        )


def _default_name(request: Request) -> str:
    options = request.options
    prefix = next((f"{flag[2:]}-" for flag in ("--mmproj", "--mtp", "--ple-only", "--dspark") if options.has(flag)), "")
    kind = "vocab" if options.has("--vocab-only") else "{FTYPE}"
    return f"{prefix}{request.file_stem}-{kind}.gguf"


def _check_values(scans: list[Scan], checkpoint: Checkpoint, findings: Findings) -> None:
    if faulty := next((tensor for found in scans for tensor in found.not_finite), None):
        findings.reporter.step("Looking for the cause of a value that is not finite")
        stored = checkpoint.adapter.tensors if checkpoint.adapter else checkpoint.tensors
        findings.refuse(
            worker.run("portkit.checkpoint.values:explain_value", stored, faulty.name, faulty.type), "values"
        )
        findings.raise_problems()


def _check_stored(parts: list[Path], scans: list[Scan], report: Report | None) -> None:
    """The scans are of the bytes on their way to the disk. A verification has read them back."""
    for part, found in zip(parts, scans, strict=True):
        name = part.name.removesuffix(PART)
        if part.stat().st_size != found.size or (report and report.sha256.get(name) != found.sha256):
            raise ConversionError(f"{name} on the disk is not what was written. Check the disk, and run it again.")


def _manifest(
    request: Request,
    origins: list[Origin],
    imatrix: Path | None,
    fired: tuple[str, ...],
    files: tuple[Path, ...],
    scans: list[Scan],
) -> Manifest:
    options = request.options
    return Manifest(
        source=origins[0],
        adapter=origins[1] if origins[1:] else None,
        imatrix_sha256=file_sha256(imatrix) if imatrix else None,
        upstream_commit=request.commit,
        patches=list(fired),
        without=sorted(options.without),
        skipped_checks=sorted(options.skip_checks),
        outtype=options.outtype or "auto",
        model_name=options.model_name,
        pre_tokenizer=options.pre_tokenizer,
        upstream_args=list(options.upstream_args),
        libraries=library_versions(),
        outputs=[
            OutputFile(file=file.name, size=s.size, sha256=s.sha256) for file, s in zip(files, scans, strict=True)
        ],
    )
