"""A projector: its tensors are held against the source's, and an image is run through libmtmd and transformers."""

import random
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checks import FAILED, NOT_RUN, PASSED, Check
from portkit.conversion.projector import as_projector
from portkit.errors import OutOfResources, PortkitError, list_some
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.scan import scan
from portkit.runtime.binaries import Runtime
from portkit.runtime.build import VISION_PROBE, build_vision
from portkit.runtime.logs import load_failure
from portkit.system import worker
from portkit.system.machine import cores
from portkit.verification import tensors, thresholds
from portkit.verification.divergence import describe_divergence
from portkit.verification.oracle import Image
from portkit.verification.reference import Reference

if TYPE_CHECKING:
    from portkit.verification import reference_jobs
else:
    reference_jobs = worker.module("portkit.verification.reference_jobs")

SIDE = 336  # pixels
KEPT = 4096  # of the embeddings' values, in an oracle


@dataclass(frozen=True)
class EncodedImage:
    """What libmtmd made of the image's first tile."""

    folder: Path
    tile: tuple[int, ...]  # width and height
    shape: tuple[int, ...]  # of the embeddings
    failure: str = ""

    def values(self) -> Any:
        import numpy as np

        return np.fromfile(self.folder / "embeddings", np.float32).reshape(self.shape)


def _image() -> bytes:
    """Blocks of colour over gradients, so that no two patches are alike."""
    chance = random.Random(0)
    blocks = [[chance.randbytes(3) for _ in range(SIDE // 8)] for _ in range(SIDE // 12)]
    points = ((x, y) for y in range(SIDE) for x in range(SIDE))
    return bytes(
        (blocks[y // 12][x // 8][c] + (x, y, x + y)[c] * 256 // SIDE % 256) // 2 for x, y in points for c in range(3)
    )


def encode_image(runtime: Runtime, gguf: Path, projector: Path, scratch: Path, layers: bool = False) -> EncodedImage:
    build_vision(runtime.folder, runtime.reporter)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "image").write_bytes(_image())
    code, log = runtime.run(VISION_PROBE, gguf, projector, str(cores()), folder, *[str(SIDE)] * 2, *["layers"] * layers)
    facts = {name: tuple(map(int, rest.split())) for name, rest in re.findall(r"^probe: (\w+)(.*)", log, re.MULTILINE)}
    return EncodedImage(folder, facts.get("tile", ()), facts.get("embeddings", ()), load_failure(log) if code else "")


def check_projector(
    gguf: Path, projector: Path, runtime: Runtime, reference: Reference, scratch: Path, hashes: dict[str, str]
) -> Iterator[Check]:
    runtime.reporter.step(f"Reading {projector.name}")
    try:
        model, found = GgufModel.read(projector), scan(projector)
    except PortkitError as error:
        yield Check("projector", FAILED, "damaged", detail=str(error))
        return
    hashes[projector.name] = found.sha256
    if found.not_finite or model.header.metadata.get("general.architecture") != "clip":
        names = list_some(tensor.name for tensor in found.not_finite)
        yield Check("projector", FAILED, detail=f"NaN or Inf in {names}." if names else "This file is no projector.")
        return
    if reference.original:
        yield _check_tensors(model, reference)
    if model.header.metadata.get("clip.has_audio_encoder"):
        yield Check("audio", NOT_RUN, detail="portkit runs no sound through the audio tower.")
    if not model.header.metadata.get("clip.has_vision_encoder"):
        return
    if runtime.commit is None:
        yield Check("image", NOT_RUN, detail="Running an image needs portkit's own build. Leave out --runtime.")
        return
    runtime.reporter.step("Running an image in libmtmd")
    if (sight := encode_image(runtime, gguf, projector, scratch, layers=bool(reference.original))).failure:
        yield Check("image", FAILED, "doesn't run", detail=sight.failure)
    else:
        yield _check_image(sight, thresholds.file_type((each for _, each in model.tensors.values()), False), reference)


def _check_tensors(model: GgufModel, reference: Reference) -> Check:
    assert reference.original
    try:
        found = tensors.compare(model, as_projector(reference.original.context), None)
    except OutOfResources:
        raise
    except PortkitError as error:
        return Check("projector", NOT_RUN, detail=f"The source's tower can't be converted to compare with. {error}")
    values, keys = tensors.check_tensors(model, found), tensors.check_metadata(model, found)
    return replace(keys if keys.status == FAILED and values.status != FAILED else values, name="projector")


def _check_image(sight: EncodedImage, grade: str, reference: Reference) -> Check:
    import numpy as np

    found, errors = sight.values(), dict[int, float]()
    if reference.oracle and (image := reference.oracle.image):
        wanted = np.array([image.values])
        found = sampled(found)[None] if list(found.shape) == image.shape else found
    elif isinstance(result := reference_embeddings(sight, reference), Check):
        return result
    else:
        wanted, errors = result
    if wanted.shape != found.shape:
        detail = f"libmtmd gives embeddings of the shape {list(sight.shape)}, and the source {list(wanted.shape)}."
        return Check("image", FAILED, "other sizes", detail=detail)
    error, limit = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)), thresholds.image_error(grade)
    detail, figures = ("", dict[str, Any]()) if error <= limit else describe_divergence(errors, "the projection")
    figures |= {"relative_error": error, "tokens": sight.shape[0]}
    return Check(
        "image", PASSED if error <= limit else FAILED, f"relative error {error:.1e}", f"{limit:g}", detail, figures
    )


def reference_embeddings(sight: EncodedImage, reference: Reference) -> tuple[Any, dict[int, float]] | Check:
    """transformers' embeddings for the same pixels, and each layer's relative error."""
    if not (source := reference.original):
        return Check("image", NOT_RUN, detail="This port's oracle has no image.")
    return source.start("image", "the image") or source.run(reference_jobs.embed_image, sight.folder, sight.tile)


def sampled(values: Any) -> Any:
    return values.reshape(-1)[:: max(1, values.size // KEPT) | 1]  # an odd step meets every column


def as_oracle(values: Any) -> Image:
    return Image(shape=list(values.shape), values=[float(f"{each:.4g}") for each in sampled(values)])
