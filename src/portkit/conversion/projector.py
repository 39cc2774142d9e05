"""The stage that writes a vision or audio tower beside its language model."""

from dataclasses import replace
from pathlib import Path

from portkit.checkpoint import Checkpoint, kind
from portkit.conversion import write
from portkit.conversion.artifact import Artifact
from portkit.conversion.destination import guard
from portkit.conversion.reading import Reading
from portkit.errors import OutOfResources, PortkitError
from portkit.findings import Findings, Refusal
from portkit.intake.options import PARTS, Asked, Options
from portkit.system.workspace import workspace

TYPES = ("f32", "f16", "bf16", "auto")  # a tower loses more to quantizing than it saves, so the others get f16
KEPT_FLAGS = ("verbose", "bigendian", "mistral_format", "no_lazy", "use_temp_file")


def as_projector(options: Options, *more: str) -> Options:
    """Of the words for upstream, it keeps those that don't choose a part of the language model or split it."""
    names = ["mmproj", *more, *(name for name in KEPT_FLAGS if name in options.asked)]
    words = tuple(f"--{name.replace('_', '-')}" for name in names)
    return replace(
        options,
        upstream_args=words,
        asked=Asked(frozenset(names)),
        single_use=False,
        tensor_types=(),
        token_embedding_type=None,
        output_tensor_type=None,
    )


def is_wanted(checkpoint: Checkpoint, options: Options) -> bool:
    whole = not checkpoint.adapter and not options.asked.flag(*PARTS, "remote", "dry_run")
    return options.mmproj and whole and bool(kind.towers(checkpoint))


def obstacle(checkpoint: Checkpoint, options: Options, tree: Path) -> str | None:
    """A warning, if the tower can't be converted. It raises Refusal if the tower itself is damaged."""
    with workspace() as scratch:
        planning = replace(as_projector(options, "dry_run"), outtype="f16")
        try:
            job = write.make_job(checkpoint, planning, None, scratch, scratch / "out/mmproj.gguf")
            write.run_upstream(job, tree, Findings(options.skip_checks))
        except OutOfResources:
            raise
        except Refusal as error:
            raise Refusal("\n".join(f"{line} --no-mmproj leaves the tower out." for line in error.problems)) from error
        except PortkitError as error:
            towers, reason = " and ".join(kind.towers(checkpoint)), str(error).removesuffix(" Leave out --mmproj.")
            return f"The {towers} tower is left out, so the model will take only text. {reason}"
    return None


def for_model(reading: Reading, model: Artifact) -> tuple[Reading, Artifact]:
    """Return the projector that goes with a model, in the same workspace so that they are published together."""
    options = replace(as_projector(reading.options), outtype=model.outtype if model.outtype in TYPES else "f16")
    name, template = model.destination.name, model.template and f"mmproj-{model.template}"
    if model.outtype not in TYPES:
        for spelling, ours in ((model.outtype.upper(), "F16"), (model.outtype, "f16")):
            name = name.replace(f"-{spelling}.gguf", f"-{ours}.gguf")
    guard(place := model.destination.with_name(f"mmproj-{name}"), reading)
    reading = replace(reading, request=replace(reading.request, options=options))
    return reading, Artifact(str(options.outtype), place, model.folder, template)


def write_projector(reading: Reading, model: Artifact) -> Artifact:
    return write.write(*for_model(reading, model))
