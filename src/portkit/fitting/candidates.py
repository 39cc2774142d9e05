"""Lists what `--fit` can choose from: each tensor's types with their sizes, and llama.cpp's own mixes."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from portkit.conversion.context import ConversionContext
from portkit.conversion.gguf_input import splitting_overhead
from portkit.conversion.outtypes import quantizer_types
from portkit.errors import ConversionError, InputError
from portkit.fitting.calibration import Calibration
from portkit.fitting.inputs import Encoding
from portkit.gguf_file.header import GgufTensor, Header
from portkit.gguf_file.imatrix import ImatrixFile
from portkit.gguf_file.types import known_types, tensor_type
from portkit.gguf_file.writing import tensor_bytes
from portkit.quantization.budget import Size
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.system.files import remove_tree
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

Types = dict[str, str]  # by tensor
IMATRIX_HEADER_BYTES = 512  # bytes, at most, that an imatrix adds to the header


def _padded(count: int) -> int:
    return -(-count // 32) * 32


def _size(tensor: GgufTensor, kind: str) -> int:
    return _padded(tensor_bytes(tensor.shape, kind))


@dataclass(frozen=True)
class Candidates:
    choices: dict[str, dict[str, int]]  # for each tensor that llama.cpp quantizes, its size in each type
    lossy: dict[str, list[str]]  # each tensor's types, except the lossless one
    tensors: dict[str, GgufTensor]  # the lossless file's tensors
    fixed: int  # bytes in the headers and the other tensors
    mixes: dict[str, Types]
    calibration: Calibration
    importances: Path  # the planner's folder, with each tensor's imatrix values

    @classmethod
    def of(cls, context: ConversionContext, calibration: Calibration) -> "Candidates":
        """List the candidates. Without an imatrix yet, assume that it will cover every layer, and plan no mixes."""
        options, tensors = context.options, calibration.layout.tensors
        # The name of the imatrix's dataset goes in the header, and so counts towards the size.
        imatrix = options.imatrix and ImatrixFile.read(options.imatrix).for_quantizer(
            calibration.scratch / "imatrix.copy"
        )

        def planned(mix: str) -> tuple[list[Header], Encoding]:
            return calibration.plan(QuantizeSettings(mix, imatrix, options.type_flags))

        headers, encoding = planned("q8_0")
        q8_types = {each.name: each.type for header in headers for each in header.tensors}
        importances = encoding.importances
        pinned, choices = _pinned(context, q8_types), {}
        for name, tensor in tensors.items():
            has_imatrix = (importances / f"{name}.importance").exists() if options.imatrix else "token_embd" not in name
            usable = (each.name for each in known_types() if each.fit and (has_imatrix or not each.needs_imatrix))
            kinds = [q8_types[name]] if name in pinned else [tensor.type, q8_types[name], *usable]
            if q8_types[name] != tensor.type or name in pinned:
                choices[name] = {k: _size(tensor, k) for k in kinds if tensor.shape[-1] % tensor_type(k).block == 0}
        fixed = sum(_padded(header.length) for header in headers) + IMATRIX_HEADER_BYTES * (not options.imatrix)
        fixed += sum(_padded(tensor.nbytes) for name, tensor in tensors.items() if name not in choices)
        fixed += splitting_overhead(context)
        mixes: dict[str, Types] = {}
        for mix in ("q8_0", *quantizer_types(ensure_tree(pin()))) if options.imatrix else ():
            with suppress(ConversionError):  # the imatrix lacks a tensor, or some rows fit no type of this mix
                mixed, encoding = planned(mix)
                remove_tree(encoding.importances)
                types = {each.name: each.type for header in mixed for each in header.tensors if each.name in choices}
                mixes |= {mix: types} if types not in mixes.values() else {}
        lossy = {
            name: sorted({*sizes, *(types[name] for types in mixes.values())} - {tensors[name].type})
            for name, sizes in choices.items()
        }
        return cls(
            choices,
            {name: kinds for name, kinds in lossy.items() if kinds},
            tensors,
            fixed,
            mixes,
            calibration,
            importances,
        )

    @property
    def weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def size_of(self, name: str, kind: str) -> int:
        return _size(self.tensors[name], kind)

    def encoding(self, types: Types) -> Encoding:
        return self.calibration.encoding(types, self.importances)

    def size(self, types: Types) -> int:
        return self.fixed + sum(_size(self.tensors[name], kind) for name, kind in types.items())

    def nearest(self, size: int) -> str:
        """Return the mix nearest in size, to name a plan in the metadata. Skip Q2_K_S, which has its own demands."""
        usual = (mix for mix in self.mixes if re.match(r"q\d_k|q8_0|iq[1-3]", mix) and mix != "q2_k_s")
        return min(usual, key=lambda mix: abs(self.size(self.mixes[mix]) - size))

    @property
    def smallest(self) -> int:
        return self.fixed + sum(min(sizes.values()) for sizes in self.choices.values())

    @property
    def largest(self) -> int:
        return self.fixed + sum(max(sizes.values()) for sizes in self.choices.values())

    def limit(self, size: str) -> int:
        """Return the --fit size in bytes. Raise InputError if even the smallest file would be larger."""
        if (limit := Size.parse(size).in_bytes(self.weights)) < (least := self.smallest):
            raise InputError(
                f"No file of this model fits in {limit:,} bytes. The smallest has {least:,} bytes "
                f"({math.ceil(800 * least / self.weights) / 100:.2f}bpw): give --fit {least} or more."
            )
        return limit


def _pinned(context: ConversionContext, names: Types) -> set[str]:
    """Return the tensors whose type the user has chosen."""
    options = context.options
    patterns = [each.partition("=")[0].lower() for each in options.tensor_types]
    patterns += ["token_embd"] * bool(options.token_embedding_type)
    patterns += [r"^output\.weight" if "output.weight" in names else r"^token_embd"] * bool(options.output_tensor_type)
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}
