"""`portkit.imatrix`."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from portkit.checkpoint.source import open_source
from portkit.conversion import calibration as calibrating
from portkit.conversion import destination, pipeline
from portkit.conversion.hashing import hashing
from portkit.conversion.manifest import SUFFIX, Origin
from portkit.conversion.publish import imatrix_manifest
from portkit.conversion.replacing import Folder, require_replaceable
from portkit.conversion.request import Request
from portkit.events import SILENT, Reporter
from portkit.gguf_file.header import read_header
from portkit.intake.options import Options, PathLike
from portkit.intake.targets import resolve
from portkit.system.machine import file_sha256
from portkit.system.workspace import publish


@dataclass(frozen=True)
class Imatrix:
    path: Path
    sha256: str
    tokens: int
    unreached: dict[str, list[int]]  # the experts that no token chose, by layer
    warnings: tuple[str, ...]


def imatrix(
    target: PathLike,
    *,
    outfile: PathLike | None = None,
    overwrite: bool = False,
    calibration: PathLike | None = None,
    source: PathLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    merge_lora: PathLike | None = None,
    skip_checks: Iterable[str] = (),
    pre_tokenizer: str | None = None,
    trust_remote_code: bool = False,
    runtime: PathLike | None = None,
    reporter: Reporter = SILENT,
) -> Imatrix:
    """Write an importance matrix for llama-quantize. The arguments are those of `portkit imatrix`."""
    options = Options(
        outtype="q4_k_m",  # any that takes a matrix
        calibration=Path(calibration) if calibration else None,
        skip_checks=tuple(skip_checks),
        pre_tokenizer=pre_tokenizer,
        trust_remote_code=trust_remote_code,
        runtime=runtime,
    )
    request = Request(
        resolve(target, source, revision, subfolder), options, merge=open_source(merge_lora) if merge_lora else None
    )
    path = destination.destination(os.fspath(outfile) if outfile else None, f"{request.target.file_stem}.imatrix.gguf")
    with ExitStack() as stack:
        reading = pipeline.read(request, stack, reporter)
        destination.guard(path, reading)
        destination.prepare_folder(path.parent)
        hashes = [stack.enter_context(hashing(each)) for each in reading.inputs]

        def origins() -> list[Origin]:
            return [each.origin() for each in hashes]

        def require() -> None:
            if not overwrite:
                named = outfile is not None and path.name == Path(outfile).name
                require_replaceable(Folder(path.parent), path.name, [path.name], origins=origins, named_by_user=named)

        require()
        reading = pipeline.checked(reading, stack, path.parent)
        prepared = stack.enter_context(calibrating.prepared(reading, path.parent))
        matrix = calibrating.importance_matrix(prepared, reading)
        (prepared.folder / "manifest").write_bytes(imatrix_manifest(reading, matrix, path.name, origins()).encode())
        facts, idle, digest = read_header(matrix).metadata, calibrating.unreached(matrix), file_sha256(matrix)
        require()
        publish(prepared.folder, {matrix.name: path.name, "manifest": path.name + SUFFIX})
    tokens = facts["imatrix.chunk_count"] * facts["imatrix.chunk_size"]
    return Imatrix(path, digest, tokens, idle, tuple(reading.findings.warnings))
