"""A projector: its tensors are held against the source's, and an image is run through libmtmd and transformers."""

import random
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portkit.errors import OutOfResources, PortkitError, some
from portkit.findings import FAILED, NOT_RUN, PASSED, Verdict
from portkit.gguf_file.model import Model
from portkit.gguf_file.scan import scan
from portkit.system.machine import cores
from portkit.upstream.build import VISION_PROBE, build_vision
from portkit.upstream.runtime import Runtime, load_failure
from portkit.verification import tensors, thresholds
from portkit.verification.divergence import parting
from portkit.verification.oracle import Image
from portkit.verification.report import Check
from portkit.verification.standards import Standard

SIDE = 336  # pixels
KEPT = 4096  # of the embeddings' values, in an oracle


@dataclass(frozen=True)
class Sight:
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


def look(runtime: Runtime, gguf: Path, projector: Path, scratch: Path, layers: bool = False) -> Sight:
    build_vision(runtime.folder, runtime.reporter)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "image").write_bytes(_image())
    code, log = runtime.run(VISION_PROBE, gguf, projector, str(cores()), folder, *[str(SIDE)] * 2, *["layers"] * layers)
    facts = {name: tuple(map(int, rest.split())) for name, rest in re.findall(r"^probe: (\w+)(.*)", log, re.MULTILINE)}
    return Sight(folder, facts.get("tile", ()), facts.get("embeddings", ()), load_failure(log) if code else "")


def check_projector(
    gguf: Path, projector: Path, runtime: Runtime, standard: Standard, scratch: Path, hashes: dict[str, str]
) -> Iterator[Check]:
    runtime.reporter.step(f"Reading {projector.name}")
    try:
        model, found = Model.read(projector), scan(projector)
    except PortkitError as error:
        yield Check("projector", FAILED, "damaged", detail=str(error))
        return
    hashes[projector.name] = found.sha256
    if found.not_finite or model.header.metadata.get("general.architecture") != "clip":
        names = some(tensor.name for tensor in found.not_finite)
        yield Check("projector", FAILED, detail=f"NaN or Inf in {names}." if names else "This file is no projector.")
        return
    if standard.original:
        yield _check_tensors(model, standard)
    if model.header.metadata.get("clip.has_audio_encoder"):
        yield Check("audio", NOT_RUN, detail="portkit runs no sound through the audio tower.")
    if not model.header.metadata.get("clip.has_vision_encoder"):
        return
    if runtime.commit is None:
        yield Check("image", NOT_RUN, detail="Running an image needs portkit's own build. Leave out --runtime.")
        return
    runtime.reporter.step("Running an image in libmtmd")
    if (sight := look(runtime, gguf, projector, scratch, layers=bool(standard.original))).failure:
        yield Check("image", FAILED, "doesn't run", detail=sight.failure)
    else:
        yield _check_image(
            sight, thresholds.file_type((each for _, each in model.tensors.values()), False), standard, runtime
        )


def _check_tensors(model: Model, standard: Standard) -> Check:
    assert standard.original
    lossless = standard.original.lossless
    try:
        found = tensors.compare(model, replace(lossless, stream=lossless.projector or lossless.stream), None)
    except OutOfResources:
        raise
    except PortkitError as error:
        return Check("projector", NOT_RUN, detail=f"The source's tower can't be converted to compare with. {error}")
    values, keys = tensors.check_tensors(model, found), tensors.check_metadata(model, found)
    return replace(keys if keys.status == FAILED and values.status != FAILED else values, name="projector")


def _check_image(sight: Sight, grade: str, standard: Standard, runtime: Runtime) -> Check:
    import numpy as np

    found, errors = sight.values(), dict[int, float]()
    if standard.oracle and (image := standard.oracle.image):
        wanted = np.array([image.values])
        found = sampled(found)[None] if list(found.shape) == image.shape else found
    elif isinstance(result := expect(sight, standard, runtime), Verdict):
        return Check("image", result.result, detail=result.reason)
    else:
        wanted, errors = result
    if wanted.shape != found.shape:
        detail = f"libmtmd gives embeddings of the shape {list(sight.shape)}, and the source {list(wanted.shape)}."
        return Check("image", FAILED, "other sizes", detail=detail)
    error, limit = float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)), thresholds.image_error(grade)
    detail, figures = ("", dict[str, Any]()) if error <= limit else parting(errors, "the projection")
    figures |= {"relative_error": error, "tokens": sight.shape[0]}
    return Check(
        "image", PASSED if error <= limit else FAILED, f"relative error {error:.1e}", f"{limit:g}", detail, figures
    )


def expect(sight: Sight, standard: Standard, runtime: Runtime) -> tuple[Any, dict[int, float]] | Verdict:
    """transformers' embeddings for the same pixels, and each layer's relative error."""
    if not standard.original:
        return Verdict(NOT_RUN, "This port's oracle has no image.")
    result: tuple[Any, dict[int, float]] | Verdict = standard.original.answer(
        "see", "the image", runtime.reporter, sight.folder, sight.tile
    )
    return result


def sampled(values: Any) -> Any:
    return values.reshape(-1)[:: max(1, values.size // KEPT) | 1]  # an odd step meets every column


def as_oracle(values: Any) -> Image:
    return Image(shape=list(values.shape), values=[float(f"{each:.4g}") for each in sampled(values)])
