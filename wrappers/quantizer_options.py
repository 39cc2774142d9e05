"""Checks that --tensor-type and --imatrix suit the model's matrices, which llama-quantize doesn't."""

import re
from collections.abc import Collection
from pathlib import Path

from portkit.checks import Findings
from portkit.gguf_file.imatrix import ImatrixFile
from portkit.upstream import quirks


def check_patterns(matrices: Collection[str], tensor_types: tuple[str, ...], findings: Findings) -> None:
    """Refuse a --tensor-type that matches no matrix, which llama-quantize would silently ignore."""
    for pattern in tensor_types:
        if not any(re.search(pattern.partition("=")[0].lower(), name) for name in matrices):
            kinds = ", ".join(dict.fromkeys(map(quirks.matrix_kind, matrices)))
            findings.refuse(f"--tensor-type {pattern} matches no matrix. Their names have: {kinds}.")


def check_imatrix(matrices: Collection[str], draft_layers: int, path: Path, findings: Findings) -> None:
    """Refuse an imatrix made for a model with other layers. llama-quantize would silently use what matches."""

    def layer(name: str) -> int:
        return int(match[1]) if (match := re.match(r"blk\.(\d+)\.", name)) else -1

    imatrix = ImatrixFile.read(path)
    blocks, depth = 1 + max(map(layer, matrices), default=-1), 1 + max(map(layer, imatrix.tensors))
    layers = blocks - draft_layers
    in_its_layers = {name for name in matrices if 0 <= layer(name) < depth}
    advice = "It was made for another model. Make one for this model with `portkit imatrix`."
    if imatrix.tensors.isdisjoint(matrices):
        findings.refuse(f"The imatrix has values for none of this model's tensors. {advice}")
    elif depth - imatrix.draft_layers > blocks or (
        depth < layers and 2 * len(imatrix.tensors & in_its_layers) >= len(in_its_layers)
    ):  # an imatrix that was cut down to a few tensors says nothing about its model's depth
        findings.refuse(f"The imatrix has values for {depth} layers, and this model has {layers}. {advice}")
