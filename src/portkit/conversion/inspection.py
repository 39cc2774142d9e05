"""`portkit.inspect`: a conversion's whole diagnosis, stopping before the first byte."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.quantization import decoded_shapes, quantization_config, sources
from portkit.checkpoint.static import unread
from portkit.conversion import projector
from portkit.conversion.guards import try_miniature
from portkit.conversion.offload import Offload, offload
from portkit.conversion.write import make_job, needs_atlas, run_upstream
from portkit.errors import ConversionError
from portkit.events import SILENT, Reporter
from portkit.findings import Findings, Verdict
from portkit.intake.options import Options, PathLike
from portkit.intake.targets import read_target, resolve
from portkit.patching.registry import all_patches, select
from portkit.system.workspace import workspace
from portkit.upstream.backends import Backend
from portkit.upstream.runtime import open_runtime
from portkit.upstream.sync import ensure
from portkit.upstream.tree import full_commit, pin
from portkit.wrappers.job import PlannedFile

# Bits a weight, in rows of whole K-quant blocks and in others. The mixes vary by model, so theirs are typical figures.
BITS = {
    "f32": (32, 32),
    "f16": (16, 16),
    "bf16": (16, 16),
    "q8_0": (8.5, 8.5),
    "q6_k": (6.57, 8.5),
    "q4_k_m": (4.9, 6.5),
}


@dataclass(frozen=True)
class Inspection:
    source: str
    revision: str | None
    architecture: str
    parameters: int
    dtypes: dict[str, int]  # stored values by type
    quantization: str | None
    files: tuple[str, ...]
    ignored_files: tuple[str, ...]
    patches: dict[str, str]  # each with the defect that it mends
    output_bytes: dict[str, int]  # estimates by output type
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    headers_only: bool
    checks: dict[str, Verdict] = field(default_factory=dict)
    device: Offload | None = None  # with `device`, if it converts
    kind: str = ""  # of model, with its towers

    @property
    def convertible(self) -> bool:
        return not self.problems


def inspect(
    target: PathLike,
    *,
    source: PathLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    upstream: str | None = None,
    skip_checks: Iterable[str] = (),
    pre_tokenizer: str | None = None,
    trust_remote_code: bool = False,
    device: str | None = None,
    prove: bool = False,
    reporter: Reporter = SILENT,
) -> Inspection:
    """Say what a checkpoint is, what is wrong with it and which patches it gets. No weights are downloaded."""
    resolved, commit = resolve(target, source, revision, subfolder), full_commit(upstream)
    options = Options(skip_checks=tuple(skip_checks), pre_tokenizer=pre_tokenizer, trust_remote_code=trust_remote_code)
    options = replace(resolved.with_defaults(options), outtype="q8_0").asking("dry_run")
    backend, offloaded = Backend(ensure(pin(), reporter), device) if device else None, None
    findings, patches = Findings(options.skip_checks), all_patches(options.wrapper)
    checkpoint, fired, plan = Checkpoint(resolved.source, {}), tuple[str, ...](), tuple[PlannedFile, ...]()
    sort = ""
    with workspace() as scratch, findings.collecting():
        reporter.step(f"Reading {resolved.source.label}")
        checkpoint = read_target(resolved, options, findings, hollow=scratch)
        fired = tuple(patch.name for patch in select(patches, checkpoint)) if checkpoint.config else ()
        if prove and checkpoint.config and findings.all_skippable:
            open_runtime(None, reporter)
            try_miniature(checkpoint, options, ensure(commit, reporter), findings, reporter)
        if _worth_planning(checkpoint, findings):
            tree = ensure(commit, reporter)
            reporter.step("Planning the conversion")
            try:
                job = make_job(checkpoint, options, resolved.name, scratch, Path(scratch, "out", "planned.gguf"))
                job = replace(job, by_atlas=needs_atlas(checkpoint, options, findings))
                outcome = run_upstream(job, tree, findings, last=False)
                fired, plan = outcome.fired, outcome.plan
            except ConversionError as error:
                findings.refuse(str(error))
        if checkpoint.config and not checkpoint.unrecognised:
            written = [tensor.name for file in plan for tensor in file.tensors]
            sort = kind.described(kind.kind_of(checkpoint, written), kind.towers(checkpoint))
        if plan and kind.towers(checkpoint) and (warning := projector.obstacle(checkpoint, options, tree)):
            findings.warn(warning)
        if backend and not findings.problems and not checkpoint.tensors:
            findings.not_run(unread(checkpoint), "device")
        elif backend and not findings.problems:
            offloaded = offload(backend, checkpoint, options, reporter)
    dtypes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        dtypes[tensor.dtype] += tensor.count
    schemes = sorted({module.scheme for module in sources(checkpoint)} - {"other"})
    method = quantization_config(checkpoint).get("quant_method")
    return Inspection(
        resolved.source.label,
        resolved.source.revision,
        checkpoint.architecture,
        sum(math.prod(shape) for shape in decoded_shapes(checkpoint).values() if shape),
        dict(dtypes.most_common()),
        " ".join(filter(None, (method, " + ".join(schemes)))) or None,
        (*checkpoint.weights, *sorted(checkpoint.files)),
        checkpoint.ignored,
        {name: patches[name].defect for name in fired},
        {name: sum(file.size(bits) for file in plan) for name, bits in BITS.items()}
        if plan and checkpoint.tensors
        else {},
        tuple(findings.problems),
        tuple(findings.warnings),
        checkpoint.hollow,
        dict(sorted(findings.checks.items())),
        offloaded,
        sort,
    )


def _worth_planning(checkpoint: Checkpoint, findings: Findings) -> bool:
    """With a file unread, upstream would only trip over what follows from that."""
    return not findings.problems or (bool(checkpoint.config) and findings.all_skippable and bool(checkpoint.weights))
