"""The quantization schemes, one to a file. Each file's SCHEME is a subclass of `Quantized`."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from portkit.checkpoint.model import Read, TensorInfo

FLOATS = ("F64", "F32", "F16", "BF16")
OWN = ("bias", "_min", "_max")  # suffixes of parameters unrelated to quantization, such as a router's bias
# These quantize activations or the KV cache at inference time. llama.cpp handles both in its own way.
RUN_TIME = frozenset(
    [f"{what}_{part}" for what in ("input", "output", "k", "v", "q") for part in ("scale", "zero_point")]
    + ["input_global_scale", "input_scale_ub", "activation_scale", "weight_activation_scale", "qscale_act"]
)
AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
WEIGHT_PARTS = ("weight_packed", "weight_blocks", "qweight", "weight")  # the names of the part that holds the levels


@dataclass(frozen=True)
class Quantized:
    """One quantized weight. The base class is used for an unrecognised scheme, which upstream may still support."""

    name: str  # the weight's name in an unquantized checkpoint
    parts: dict[str, TensorInfo]  # every tensor of the module, by its name after the module's
    config: dict[str, Any]  # the checkpoint's quantization config
    architecture: str

    NEEDS: ClassVar[tuple[str, ...]] = ()  # the parts required besides the weight
    MAY_HAVE: ClassVar[tuple[str, ...]] = ()

    @property
    def method(self) -> str | None:
        return self.config.get("quant_method")

    @property
    def packing(self) -> str | None:
        """The method whose layout the integers have. AutoRound borrows another method's."""
        if self.method != "auto-round":
            return self.method
        return AUTO_ROUND_PACKINGS.get(str(self.config.get("packing_format")))

    @property
    def weight(self) -> TensorInfo:
        return next(self.parts[part] for part in WEIGHT_PARTS if part in self.parts)

    def is_claimed(self) -> bool:
        """Return whether the parts belong to this scheme. At most one scheme claims a weight."""
        return False

    @property
    def scheme(self) -> str:
        return "other"

    @property
    def dtype(self) -> str:
        """The dtype to which the decoded values are rounded."""
        return "F32"

    @property
    def has_few_levels(self) -> bool:
        """Whether its values are integers of up to 4 bits, times a scale and plus an offset."""
        return False

    def measure(self) -> tuple[int, ...] | str:
        """Return the decoded shape, or a description of the problem that reads on from the module's name."""
        if self.method == "auto-round":
            return (
                f"is AutoRound's with packing_format = {self.config.get('packing_format')}, which portkit doesn't know"
            )
        return f"is quantized with {self.method}" if self.method else "holds integers, and no config says of what sort"

    def rows(self, read: Read, start: int, stop: int) -> Any:
        raise NotImplementedError

    def upstream_reads(self, keeps_fp8: bool) -> bool:
        """Return whether upstream can be left to read this weight: it either gets it right or fails.

        `keeps_fp8` is true for the output type `auto`, with which upstream keeps FP8 as it is.
        """
        return type(self) is Quantized and self.method is not None

    def _shape_or_fault(self) -> tuple[int, ...] | str:
        if missing := next((part for part in self.NEEDS if part not in self.parts), None):
            return f"is quantized as {self.scheme}, and lacks {{}}.{missing}"
        return self.measure()

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The decoded shape, or None if the weight can't be decoded."""
        return None if isinstance(result := self._shape_or_fault(), str) or self.strange else result

    @property
    def strange(self) -> str | None:
        """The name of a part that the scheme doesn't recognise, if there is one."""
        known = (*self.NEEDS, *self.MAY_HAVE, *RUN_TIME)
        others = (part for part, info in self.parts.items() if info is not self.weight and not part.endswith(OWN))
        return next((part for part in others if part not in known), None)

    @property
    def fault(self) -> str | None:
        """The reason why the weight can't be decoded, if any. {} stands for the module's name."""
        if isinstance(result := self._shape_or_fault(), str):
            return result
        return self.strange and f"has {{}}.{self.strange}, which portkit doesn't know in {self.scheme}"


@cache
def table() -> tuple[type[Quantized], ...]:
    """Import and return the scheme classes. They import numpy, so this is called only for a quantized checkpoint."""
    names = (each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_"))
    return tuple(importlib.import_module(f"{__name__}.{name}").SCHEME for name in names)
