"""Verifies a projector: compares its tensors with the source's, and its image embeddings with transformers'."""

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
from portkit.runtime.build import VISION_PROBE
from portkit.runtime.engine import Engine
from portkit.runtime.logs import load_failure
from portkit.system import worker
from portkit.system.machine import cores
from portkit.verification import tensors, thresholds
from portkit.verification.divergence import describe_divergence
from portkit.verification.lossless_pass import LosslessPass
from portkit.verification.oracle import Image
from portkit.verification.reference import Reference

if TYPE_CHECKING:
    from portkit.verification import reference_jobs
else:
    reference_jobs = worker.module("portkit.verification.reference_jobs")

SIDE = 336  # pixels
KEPT = 4096  # roughly how many embedding values an oracle stores


@dataclass(frozen=True)
class EncodedImage:
    """libmtmd's output for the first tile of the test image."""

    folder: Path
    tile: tuple[int, ...]  # width and height
    shape: tuple[int, ...]  # of the embeddings
    failure: str = ""

    def values(self) -> Any:
        import numpy as np

        return np.fromfile(self.folder / "embeddings", np.float32).reshape(self.shape)


def _test_image() -> bytes:
    """Return an RGB test image of coloured blocks over gradients, so that no two patches are alike."""
    rng = random.Random(0)
    blocks = [[rng.randbytes(3) for _ in range(SIDE // 8)] for _ in range(SIDE // 12)]
    points = ((x, y) for y in range(SIDE) for x in range(SIDE))
    return bytes(
        (blocks[y // 12][x // 8][c] + (x, y, x + y)[c] * 256 // SIDE % 256) // 2 for x, y in points for c in range(3)
    )


def encode_image(runtime: Runtime, gguf: Path, projector: Path, scratch: Path, layers: bool = False) -> EncodedImage:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "image").write_bytes(_test_image())
    code, log = runtime.run(VISION_PROBE, gguf, projector, str(cores()), folder, *[str(SIDE)] * 2, *["layers"] * layers)
    facts = {name: tuple(map(int, rest.split())) for name, rest in re.findall(r"^probe: (\w+)(.*)", log, re.MULTILINE)}
    return EncodedImage(folder, facts.get("tile", ()), facts.get("embeddings", ()), load_failure(log) if code else "")


def check_projector(
    gguf: Path, projector: Path, runtime: Runtime, reference: Reference, scratch: Path, hashes: dict[str, str]
) -> Iterator[Check]:
    runtime.reporter.step(f"Reading {projector.name}")
    try:
        model, scanned = GgufModel.read(projector), scan(projector)
    except PortkitError as error:
        yield Check("projector", FAILED, "damaged", detail=str(error))
        return
    hashes[projector.name] = scanned.sha256
    if scanned.not_finite or model.header.metadata.get("general.architecture") != "clip":
        names = list_some(tensor.name for tensor in scanned.not_finite)
        yield Check("projector", FAILED, detail=f"NaN or Inf in {names}." if names else "This is not a projector.")
        return
    if reference.original:
        yield _check_tensors(model, reference, runtime.engine(scratch))
    if model.header.metadata.get("clip.has_audio_encoder"):
        yield Check("audio", NOT_RUN, detail="portkit doesn't run the audio tower.")
    if not model.header.metadata.get("clip.has_vision_encoder"):
        return
    if runtime.commit is None:
        yield Check("image", NOT_RUN, detail="Running an image needs portkit's own build. Leave out --runtime.")
        return
    runtime.reporter.step("Running an image in libmtmd")
    if (image := encode_image(runtime, gguf, projector, scratch, layers=bool(reference.original))).failure:
        yield Check("image", FAILED, "doesn't run", detail=image.failure)
    else:
        yield _check_image(image, thresholds.file_type((each for _, each in model.tensors.values()), False), reference)


def _check_tensors(model: GgufModel, reference: Reference, engine: Engine) -> Check:
    assert reference.original
    try:
        comparison = LosslessPass(engine).run(model, as_projector(reference.original.context)).comparison
    except OutOfResources:
        raise
    except PortkitError as error:
        return Check("projector", NOT_RUN, detail=f"The source's tower can't be converted to compare with. {error}")
    values, keys = tensors.check_tensors(model, comparison), tensors.check_metadata(model, comparison)
    return replace(keys if keys.status == FAILED and values.status != FAILED else values, name="projector")


def _check_image(encoded: EncodedImage, grade: str, reference: Reference) -> Check:
    import numpy as np

    actual, errors = encoded.values(), dict[int, float]()
    if reference.oracle and (image := reference.oracle.image):
        expected = np.array([image.values])
        actual = sampled(actual)[None] if list(actual.shape) == image.shape else actual
    elif isinstance(result := reference_embeddings(encoded, reference), Check):
        return result
    else:
        expected, errors = result
    if expected.shape != actual.shape:
        detail = f"libmtmd gives embeddings of the shape {list(encoded.shape)}, and the source {list(expected.shape)}."
        return Check("image", FAILED, "other sizes", detail=detail)
    error, limit = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected)), thresholds.image_error(grade)
    detail, figures = ("", dict[str, Any]()) if error <= limit else describe_divergence(errors, "the projection")
    figures |= {"relative_error": error, "tokens": encoded.shape[0]}
    return Check(
        "image", PASSED if error <= limit else FAILED, f"relative error {error:.1e}", f"{limit:g}", detail, figures
    )


def reference_embeddings(encoded: EncodedImage, reference: Reference) -> tuple[Any, dict[int, float]] | Check:
    """Return transformers' embeddings for the same pixels and each layer's relative error, or why there are none."""
    if not (source := reference.original):
        return Check("image", NOT_RUN, detail="This port's oracle has no image.")
    return source.start("image", "the image") or source.run(reference_jobs.embed_image, encoded.folder, encoded.tile)


def sampled(values: Any) -> Any:
    return values.reshape(-1)[:: max(1, values.size // KEPT) | 1]  # an odd stride spreads over the columns


def as_oracle(values: Any) -> Image:
    return Image(shape=list(values.shape), values=[float(f"{each:.4g}") for each in sampled(values)])
