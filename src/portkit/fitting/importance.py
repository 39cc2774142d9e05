"""Measures an imatrix (importance matrix): on the reference model if there is one, and otherwise in llama-imatrix."""

from pathlib import Path
from typing import TYPE_CHECKING

from portkit.conversion.context import ConversionContext
from portkit.errors import list_some
from portkit.fitting.calibration import Calibration, calibration_worker
from portkit.fitting.llama_imatrix import run_llama_imatrix
from portkit.gguf_file.imatrix import ImatrixFile, unreached_experts
from portkit.system import worker
from portkit.upstream.quirks import matrix_kind

if TYPE_CHECKING:
    from portkit.fitting import input_squares
else:
    input_squares = worker.module("portkit.fitting.input_squares")


def measure_imatrix(context: ConversionContext, calibration: Calibration) -> Path:
    """Return the path of the imatrix, which lasts as long as the calibration."""
    path = calibration.scratch / "imatrix.gguf"
    if calibration.no_reference:
        context.reporter.log(f"Using llama-imatrix. {calibration.no_reference}")
        run_llama_imatrix(context, calibration, path)
    else:
        passages = calibration.schedule.for_imatrix
        measurer = calibration_worker(
            context, f"Measuring the imatrix on {len(passages) * calibration.schedule.length:,} tokens"
        )
        measurer.run(input_squares.measure, calibration.inputs, passages, calibration.unmatched, path)
    if calibration.unmatched:
        kinds = list_some(list(dict.fromkeys(map(matrix_kind, calibration.unmatched))))
        context.findings.warn(f"transformers doesn't multiply by {kinds} as llama.cpp does, so that isn't calibrated.")
    layout = calibration.layout
    if layout.draft_layers and not ImatrixFile.read(path).has_layer(layout.depth):
        context.findings.warn("The draft (MTP) layers can't be run here, so they are quantized without an imatrix.")
    if unreached := unreached_experts(path):
        layers = (f"{', '.join(map(str, experts))} in {layer}" for layer, experts in unreached.items())
        context.findings.warn(
            f"The calibration text never reached the experts {list_some(layers, 12, '; ')}, so they have no statistics "
            "from tokens of their own. A longer or more varied text may reach them."
        )
    return path
