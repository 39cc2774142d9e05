"""What a release will make, where, and about how much disk that takes. It reads only headers."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint import kind
from portkit.checkpoint.hub import HubFile
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.quantization import decoded_shapes, lossless_type
from portkit.checkpoint.weights import choose_weights
from portkit.conversion.held import with_port
from portkit.conversion.manifest import MATRIX_SUFFIX, SUFFIX
from portkit.conversion.outtypes import by_converter, check_guidance, check_type, is_size, needs_matrix
from portkit.conversion.replacing import Folder, Store
from portkit.conversion.request import Request
from portkit.errors import InputError
from portkit.events import Reporter
from portkit.findings import Findings
from portkit.fitting.budget import Size
from portkit.gguf_file.header import is_shard_of
from portkit.gguf_file.types import tensor_type
from portkit.intake.options import Options
from portkit.intake.targets import Target, read_target
from portkit.releases.record import CARD, CHART, MODELFILE, RECORD, Release
from portkit.releases.terms import Terms, read_terms
from portkit.system.workspace import workspace

DEFAULT_TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m")
LARGEST_FILE = "48GB"  # huggingface_hub downloads no more than 50 GB over plain HTTP
BYTES_PER_TOKEN = 44  # in the header: its text, its type, and its merge or score
DISK_MARGIN = 1.05  # a mix's size is only estimated
PROJECTOR, MATRIX = "mmproj", "imatrix"  # they stand where a type does


@dataclass(frozen=True)
class Step:
    type: str
    file: str
    size: int  # an estimate
    exists: bool  # it is kept, unless it proves stale


@dataclass(frozen=True)
class Plan:
    target: Target
    options: Options
    folder: Path
    name: str
    types: tuple[str, ...]
    terms: Terms
    earlier: Release | None = None  # what the folder held
    steps: tuple[Step, ...] = ()
    parameters: int = 0
    lossless: int = 0  # bytes

    def path(self, outtype: str) -> Path:
        """Of the whole file, whatever its shards are called."""
        own = {PROJECTOR: f"mmproj-{self.name}-F16.gguf", MATRIX: self.name + MATRIX_SUFFIX}
        return self.folder / own.get(outtype, f"{self.name}-{label(outtype)}.gguf")

    def manifest(self, outtype: str) -> Path:
        return self.folder / (self.path(outtype).name + SUFFIX)

    @property
    def other_types(self) -> list[str]:
        """The types that earlier runs have left in the folder, and that this run wasn't asked for."""
        pattern = re.compile(rf"{re.escape(self.name)}-([\w.]+)\.gguf{re.escape(SUFFIX)}")
        found = (match[1].lower() for match in map(pattern.fullmatch, sorted(Folder(self.folder).names)) if match)
        return [each for each in found if each not in self.types and self.manifest(each).exists()]

    @property
    def files(self) -> list[str]:
        """Every file that the release may hold, and so upload, with those of earlier runs."""
        earlier = [*self.other_types, *(each for each in (PROJECTOR, MATRIX) if self.manifest(each).exists())]
        outputs = dict.fromkeys([*(step.file for step in self.steps), *(self.path(each).name for each in earlier)])
        return [*outputs, *(name + SUFFIX for name in outputs), *self.terms.files, CHART, MODELFILE, RECORD, CARD]

    def outputs(self, store: Store) -> dict[str, list[str]]:
        """Return the names that each step may write in a folder or a repository, by the name without shard numbers."""

        def names(step: Step) -> list[str]:
            may_split = DISK_MARGIN * step.size > (self.options.largest_file or 0)
            return [step.file, *(name for name in store.names if may_split and is_shard_of(name, step.file))]

        return {step.file: names(step) for step in self.steps}

    def makes(self, outtype: str) -> bool:
        return any(step.type == outtype for step in self.steps)

    def is_guided(self, outtype: str) -> bool:
        """A matrix that only some type needs changes no other, so each has the bytes that `convert` gives it."""
        given = self.options.calibration or self.options.imatrix
        return needs_matrix(outtype) or bool(given and not by_converter(outtype, self.options_for(outtype)))

    def options_for(self, outtype: str) -> Options:
        """A port's own type gets its tensors' types. The matrix is the release's, whatever a lock holds."""
        options = with_port(Request(self.target, replace(self.options, outtype=outtype)))
        return replace(options, imatrix=None, plan=None, calibration=self.options.calibration)

    @property
    def disk(self) -> int:
        """With the lossless copy that measuring takes, and room to make a stale file again."""
        missing = [step for step in self.steps if not step.exists]
        again = max((step.size for step in self.steps if step.exists), default=0)
        measures = any(is_size(step.type) or (step.type == MATRIX and not self.options.imatrix) for step in missing)
        return math.ceil(DISK_MARGIN * (sum(step.size for step in missing) + self.lossless * measures + again))


def label(outtype: str) -> str:
    return outtype if outtype in (PROJECTOR, MATRIX) else outtype.upper().replace("BPW", "bpw")


def chosen_types(types: str | Iterable[str] | None, reporter: Reporter) -> tuple[str, ...]:
    words = types.split(",") if isinstance(types, str) else DEFAULT_TYPES if types is None else types
    names = (str(word).replace(" ", "").lower() for word in words)
    found = tuple(dict.fromkeys(f"{name}b" if name.isdecimal() else name for name in names if name))
    if not found or "auto" in found:
        raise InputError(f"--types has to name each type or size, such as {','.join(DEFAULT_TYPES[:2])},4.5GB.")
    for each in found:
        check_type(each, reporter, "--types")
    return found


def plans(
    targets: Sequence[Target], options: Options, types: tuple[str, ...], outdir: Path, reporter: Reporter
) -> list[Plan]:
    # Other weights than a port's own are released under their own name.
    stems = ((target if target.ports_own_source else Target(target.source, None)).file_stem for target in targets)
    names = [re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "model" for stem in stems]
    if twice := [name for name in names if [each.lower() for each in names].count(name.lower()) > 1]:
        raise InputError(f"Two targets are named {twice[0]}, and would share a folder. Release them one at a time.")
    found = []
    for target, name in zip(targets, names, strict=True):
        folder = outdir / name if targets[1:] else outdir
        if any((folder / each).exists() for each in ("config.json", "params.json", "port.toml")):
            raise InputError(
                f"{folder} holds a checkpoint or a port, with a README of its own. Choose another --outdir."
            )
        text = target.port.guided(options).calibration if target.port else options.calibration
        plan = Plan(target, replace(options, calibration=text), folder, name, types, read_terms(target, reporter))
        found.append(_estimated(with_earlier_run(plan)))
    return found


def with_earlier_run(plan: Plan) -> Plan:
    """Return the plan with the record that its folder holds now."""
    plan, options = replace(plan, earlier=read_record(Folder(plan.folder))), plan.options
    guided = plan.earlier and plan.earlier.imatrix and "--imatrix" in plan.earlier.command
    takes_none = all(by_converter(each, options) for each in plan.types)  # so the earlier files may keep theirs
    if guided and takes_none and not (options.calibration or options.imatrix) and plan.path(MATRIX).exists():
        return replace(plan, options=replace(options, imatrix=plan.path(MATRIX)))
    return plan


def read_record(store: Store) -> Release | None:
    """Return the release.json of a folder or a repository, or None if there is none that portkit can read."""
    with suppress(InputError):
        return Release.read(store.path(RECORD)) if RECORD in store.names else None
    return None


def _estimated(plan: Plan) -> Plan:
    options, findings = plan.options, Findings(plan.options.skip_checks)
    given = options.imatrix
    if given and given == plan.path(MATRIX) and not plan.manifest(MATRIX).exists():
        raise InputError(f"The release writes its own copy of the imatrix to {given}. Move yours out of that folder.")
    check_guidance((*plan.types, "q4_k_m"), options)  # a matrix may be for an earlier run's types
    with workspace() as scratch:
        checkpoint = read_target(plan.target, plan.target.with_defaults(options), findings, hollow=scratch)
    findings.raise_problems()
    shapes = {name: shape for name, shape in decoded_shapes(checkpoint).items() if shape}
    if checkpoint.hollow and not shapes:  # pickled weights have no header. They are taken to have 16 bits.
        stated = (
            HubFile.at(*checkpoint.source.on_hub(name)).stated()[0] for name in choose_weights(checkpoint.source)[0]
        )
        shapes = {"all": (sum(stated) // 512, 256)}
    tower = sum(math.prod(shape) for name, shape in shapes.items() if OTHER_TOWERS.search(name))
    own = {name: shape for name, shape in shapes.items() if not OTHER_TOWERS.search(name)}
    parameters = sum(map(math.prod, own.values()))
    vocabulary = BYTES_PER_TOKEN * (checkpoint.settings.get("vocab_size") or 0)

    def estimate(outtype: str) -> int:
        if is_size(outtype):
            return Size.parse(outtype).in_bytes(parameters)
        whole, other = _bits(outtype)

        def bits(name: str, shape: tuple[int, ...]) -> float:
            """Vectors stay in float32, and a mix keeps the output head at Q6_K, or else Q8_0."""
            if len(shape) < 2:
                return 32
            least = 6.6 if name == (checkpoint.head or checkpoint.embeddings) else 0
            return max(other, least and 8.5) if shape[-1] % 256 else max(whole, least)

        return vocabulary + int(sum(math.prod(shape) * bits(name, shape) for name, shape in own.items()) / 8)

    sizes = {MATRIX: 4 * sum(shape[-1] for shape in own.values())} if any(map(plan.is_guided, plan.types)) else {}
    sizes |= {outtype: estimate(outtype) for outtype in plan.types}
    sizes |= {PROJECTOR: 2 * tower} if options.mmproj and kind.towers(checkpoint) else {}
    steps = (Step(each, plan.path(each).name, size, plan.manifest(each).exists()) for each, size in sizes.items())
    return replace(
        plan, steps=tuple(steps), parameters=parameters + tower, lossless=estimate(lossless_type(checkpoint))
    )


def _bits(outtype: str) -> tuple[float, float]:
    """For a weight in a row of whole K-quant blocks, and in another. A mix keeps some tensors wider than its name."""
    if outtype in ("f32", "f16", "bf16", "q8_0"):
        stored = tensor_type(outtype.upper())
        return (bits := 8 * stored.block_bytes / stored.block), bits
    digit = int(re.findall(r"\d", outtype)[0])
    return digit + (0.5 if outtype.startswith(("iq", "q6")) else 0.9), min(8.5, max(4.5, 1.6 * digit))
