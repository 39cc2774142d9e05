"""Plans the projector (mmproj) file, which holds a model's vision or audio tower beside the language model."""

from dataclasses import replace

from portkit.checkpoint import kind
from portkit.checks import Refusal
from portkit.conversion import write
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.destination import check_destination
from portkit.errors import OutOfResources, PortkitError
from portkit.upstream.flags import PARTS

TYPES = ("f32", "f16", "bf16", "auto")  # any other type gets f16: quantizing a tower costs more than it saves
KEPT_FLAGS = ("verbose", "bigendian", "mistral_format", "no_lazy", "use_temp_file")


def as_projector(context: ConversionContext) -> ConversionContext:
    """Return the context for the tower, without the flags that choose a part of the language model or split it."""
    tower = replace(context.without_flags(), largest_file=None)
    tower = replace(tower, options=tower.options.without_type_flags())
    for name in ("mmproj", *(name for name in KEPT_FLAGS if name in context.flags)):
        tower = tower.with_flag(name)
    return tower


def is_wanted(context: ConversionContext) -> bool:
    is_whole = not context.checkpoint.adapter and not context.flags.first(*PARTS, "remote", "dry_run")
    return context.options.mmproj and is_whole and bool(kind.towers(context.checkpoint))


def require_convertible(context: ConversionContext) -> None:
    """Raise Refusal unless llama.cpp converts the tower."""
    try:
        write.dry_run(write.with_separate_findings(as_projector(context)), "f16")
    except OutOfResources:
        raise
    except Refusal as error:
        raise Refusal("\n".join(f"{line} --no-mmproj leaves the tower out." for line in error.problems)) from error
    except PortkitError as error:
        towers = " and ".join(kind.towers(context.checkpoint))
        cure = "With --no-mmproj the model is written without it, and takes only text."
        raise Refusal(f"The {towers} tower can't be converted. {' '.join(str(error).splitlines())} {cure}") from error


def for_model(context: ConversionContext, model: Artifact) -> tuple[ConversionContext, Artifact]:
    """Return the projector that goes with a model, in the same workspace so that they are moved into place together."""
    name, template = model.destination.name, model.template and f"mmproj-{model.template}"
    if model.outtype not in TYPES:
        for spelling, replacement in ((model.outtype.upper(), "F16"), (model.outtype, "f16")):
            name = name.replace(f"-{spelling}.gguf", f"-{replacement}.gguf")
    check_destination(path := model.destination.with_name(f"mmproj-{name}"), context)
    projector = Artifact(model.outtype if model.outtype in TYPES else "f16", path, model.folder, template)
    return as_projector(context), replace(projector, runs_with=model.runs_with, fingerprint=model.fingerprint)
