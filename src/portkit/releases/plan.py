"""Plans a release from the weights' headers alone: its output files, their folder, and the disk space needed."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint import kind
from portkit.checkpoint.hub.client import HubFile
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.quantization import decoded_shapes, lossless_type
from portkit.checkpoint.weights import choose_weights
from portkit.conversion.context import new_context
from portkit.conversion.manifest import IMATRIX_SUFFIX, SUFFIX
from portkit.conversion.outtypes import (
    IMATRIX,
    PROJECTOR,
    asks_for_calibration,
    check_quantization_options,
    check_type,
    file_tag,
    is_converter_type,
    is_size,
    needs_imatrix,
)
from portkit.conversion.reading import read_checkpoint, with_adapter_to_merge
from portkit.conversion.replacing import Folder, Store
from portkit.conversion.target import Target
from portkit.errors import InputError
from portkit.events import Reporter
from portkit.gguf_file.header import is_shard_of
from portkit.inference.ollama import MODELFILE
from portkit.options import Options
from portkit.quantization.budget import Size
from portkit.quantization.sizes import SIZE_MARGIN, estimate_size
from portkit.releases.license import License, read_license
from portkit.releases.record import CARD, CHART, PARAMS, RECORD, TEMPLATE, Release
from portkit.system.workspace import workspace
from portkit.verification.quality import POSITIONS

DEFAULT_TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m")
LARGEST_FILE = "48GB"  # huggingface_hub downloads no more than 50 GB over plain HTTP
BYTES_PER_TOKEN = 44  # in the GGUF header: a token's text, its type, and its merge or score


@dataclass(frozen=True)
class Step:
    type: str
    file: str
    size: int  # an estimate
    exists: bool  # an existing file is kept, unless it turns out to be stale


@dataclass(frozen=True)
class ReleasePlan:
    target: Target
    options: Options
    folder: Path
    name: str
    types: tuple[str, ...]
    terms: License
    largest_file: int  # bytes
    earlier: Release | None = None  # the record that an earlier run left in the folder
    steps: tuple[Step, ...] = ()
    parameters: int = 0
    lossless: int = 0  # bytes
    logit_bytes: int = 0  # the source's logits, which wait on the disk while the files are compared with them
    calibrates: bool = False  # whether types get an imatrix that they could do without, though none was asked for
    destination: tuple[str, str | None] | None = None  # the repository and the branch to upload to

    def path(self, outtype: str) -> Path:
        """Return an output's path, without shard numbers."""
        special = {PROJECTOR: f"mmproj-{self.name}-F16.gguf", IMATRIX: self.name + IMATRIX_SUFFIX}
        return self.folder / special.get(outtype, f"{self.name}-{file_tag(outtype)}.gguf")

    def manifest(self, outtype: str) -> Path:
        return self.folder / (self.path(outtype).name + SUFFIX)

    @property
    def other_types(self) -> list[str]:
        """The types that earlier runs have left in the folder, and that this run wasn't asked for."""
        pattern = re.compile(rf"{re.escape(self.name)}-([\w.]+)\.gguf{re.escape(SUFFIX)}")
        tags = (match[1].lower() for match in map(pattern.fullmatch, sorted(Folder(self.folder).names)) if match)
        types = (size if is_size(size := tag.replace("_", ".")) else tag for tag in tags)
        return [each for each in types if each not in self.types and self.manifest(each).exists()]

    @property
    def files(self) -> list[str]:
        """Every file that the release may contain and upload, including those from earlier runs."""
        earlier = [*self.other_types, *(each for each in (PROJECTOR, IMATRIX) if self.manifest(each).exists())]
        outputs = dict.fromkeys([*(step.file for step in self.steps), *(self.path(each).name for each in earlier)])
        descriptions = (*self.terms.files, CHART, MODELFILE, TEMPLATE, PARAMS, RECORD, CARD)
        return [*outputs, *(name + SUFFIX for name in outputs), *descriptions]

    def outputs(self, store: Store) -> dict[str, list[str]]:
        """Return the names that each step may write in a folder or a repository, by the name without shard numbers."""

        def names(step: Step) -> list[str]:
            may_split = SIZE_MARGIN * step.size > self.largest_file
            return [step.file, *(name for name in store.names if may_split and is_shard_of(name, step.file))]

        return {step.file: names(step) for step in self.steps}

    def makes(self, outtype: str) -> bool:
        return any(step.type == outtype for step in self.steps)

    def uses_imatrix(self, outtype: str) -> bool:
        options, port = self.options_for(outtype), self.target.port
        is_ports_own = port and outtype == port.settings.outtype.lower()  # which keeps the bytes of the port's recipe
        is_wanted = asks_for_calibration(options) or options.imatrix or (self.calibrates and not is_ports_own)
        return needs_imatrix(outtype) or bool(is_wanted and not is_converter_type(outtype, options))

    def options_for(self, outtype: str) -> Options:
        """Return a type's options, with a port's tensor types for its own type, but always the release's imatrix."""
        return replace(
            self.target.with_defaults(replace(self.options, outtype=outtype)), calibration=self.options.calibration
        )

    @property
    def disk(self) -> int:
        """The disk space needed, including one file's blocks from GPTQ, and room to rebuild a stale file."""
        missing = [step for step in self.steps if not step.exists]
        rebuild = max((step.size for step in self.steps if step.exists), default=0)
        blocks = max((step.size for step in missing), default=0) * self.options.uses_gptq
        return math.ceil(
            SIZE_MARGIN * (sum(step.size for step in missing) + blocks + rebuild + self.logit_bytes * bool(missing))
        )


def label(outtype: str) -> str:
    return outtype if outtype in (PROJECTOR, IMATRIX) else outtype.upper().replace("BPW", "bpw")


def parse_types(types: str | Iterable[str] | None, reporter: Reporter) -> tuple[str, ...]:
    words = types.split(",") if isinstance(types, str) else DEFAULT_TYPES if types is None else types
    names = (str(word).replace(" ", "").lower() for word in words)
    outtypes = tuple(dict.fromkeys(f"{name}b" if name.isdecimal() else name for name in names if name))
    if not outtypes or "auto" in outtypes:
        raise InputError(f"--types has to name each type or size, such as {','.join(DEFAULT_TYPES[:2])},4.5GB.")
    for each in outtypes:
        check_type(each, reporter, "--types")
    return outtypes


def plan_releases(
    targets: Sequence[Target],
    options: Options,
    types: tuple[str, ...],
    outdir: Path,
    largest_file: int,
    calibrate: bool,
    reporter: Reporter,
) -> list[ReleasePlan]:
    # Weights given with --source are released under their own name, not the port's.
    stems = ((target if target.ports_own_source else replace(target, port=None)).file_stem for target in targets)
    names = [re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "model" for stem in stems]
    if clash := [name for name in names if [each.lower() for each in names].count(name.lower()) > 1]:
        raise InputError(f"Two targets are named {clash[0]}, and would share a folder. Release them one at a time.")
    planned = []
    for target, name in zip(targets, names, strict=True):
        folder = outdir / name if targets[1:] else outdir
        if any((folder / each).exists() for each in ("config.json", "params.json", "port.toml")):
            raise InputError(
                f"{folder} holds a checkpoint or a port, with a README of its own. Choose another --outdir."
            )
        guided = target.port.guided(options) if target.port else options
        # The converter names a hub model after its id, and a locked port has to keep its hash.
        keeps_name = (target.port.lock_path.exists() or target.ports_own_source) if target.port else target.source.repo
        plan = ReleasePlan(
            target if keeps_name else replace(target, title=name),
            replace(options, calibration=guided.calibration, calibration_tokens=guided.calibration_tokens),
            folder,
            name,
            types,
            read_license(target, options.license, reporter),
            largest_file,
            calibrates=calibrate,
        )
        planned.append(_estimate_sizes(with_earlier_run(plan)))
    return planned


def with_earlier_run(plan: ReleasePlan) -> ReleasePlan:
    """Return the plan, updated with the release.json that is now in its folder."""
    plan, options = replace(plan, earlier=read_record(Folder(plan.folder))), plan.options
    had_imatrix = plan.earlier and plan.earlier.all_use_imatrix
    takes_none = all(is_converter_type(each, options) for each in plan.types)
    # If no requested type can use an imatrix, keep the earlier run's, so that its files stay current.
    if (
        had_imatrix
        and takes_none
        and not (asks_for_calibration(options) or options.imatrix)
        and plan.path(IMATRIX).exists()
    ):
        return replace(plan, options=replace(options, imatrix=plan.path(IMATRIX)))
    return plan


def read_record(store: Store) -> Release | None:
    """Return the release.json of a folder or a repository, or None if there is none that portkit can read."""
    with suppress(InputError):
        return Release.read(store.path(RECORD)) if RECORD in store.names else None
    return None


def _estimate_sizes(plan: ReleasePlan) -> ReleasePlan:
    options, context = plan.options, with_adapter_to_merge(new_context(plan.target, plan.options))
    given = options.imatrix
    if given and given == plan.path(IMATRIX) and not plan.manifest(IMATRIX).exists():
        raise InputError(f"The release writes its own copy of the imatrix to {given}. Move yours out of that folder.")
    # Adding q4_k_m lets an imatrix pass the check, since it may be meant for an earlier run's types.
    check_quantization_options((*plan.types, "q4_k_m"), options, context.flags)
    with workspace() as scratch:
        checkpoint = read_checkpoint(context, headers_only=scratch, for_sizes=True)
    context.findings.raise_problems()
    generates = kind.kind_of(checkpoint) == kind.GENERATION and not checkpoint.settings.get("is_encoder_decoder")
    plan = replace(plan, calibrates=plan.calibrates and generates)
    shapes = {name: shape for name, shape in decoded_shapes(checkpoint).items() if shape}
    if checkpoint.headers_only and not shapes:  # pickled weights have no header, so assume 16 bits each
        file_sizes = (
            HubFile.at(*checkpoint.source.on_hub(name)).stated()[0] for name in choose_weights(checkpoint.source)[0]
        )
        shapes = {"all": (sum(file_sizes) // 512, 256)}
    tower = sum(math.prod(shape) for name, shape in shapes.items() if OTHER_TOWERS.search(name))
    own = {name: shape for name, shape in shapes.items() if not OTHER_TOWERS.search(name)}
    parameters = sum(map(math.prod, own.values()))
    tokens = checkpoint.settings.get("vocab_size") or 0

    def estimate(outtype: str) -> int:
        if is_size(outtype):
            return Size.parse(outtype).in_bytes(parameters)
        return BYTES_PER_TOKEN * tokens + estimate_size(own, outtype, checkpoint.head or checkpoint.embeddings)

    sizes = {IMATRIX: 4 * sum(shape[-1] for shape in own.values())} if any(map(plan.uses_imatrix, plan.types)) else {}
    sizes |= {outtype: estimate(outtype) for outtype in plan.types}
    sizes |= {PROJECTOR: 2 * tower} if options.mmproj and kind.towers(checkpoint) else {}
    steps = (Step(each, plan.path(each).name, size, plan.manifest(each).exists()) for each, size in sizes.items())
    return replace(
        plan,
        steps=tuple(steps),
        parameters=parameters + tower,
        lossless=estimate(lossless_type(checkpoint)),
        logit_bytes=4 * POSITIONS * tokens * (generates and options.verify),
    )
