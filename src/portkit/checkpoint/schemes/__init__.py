"""The quantization schemes, one to a file. Each file's SCHEME is a subclass of `Quantized`."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from portkit.checkpoint.model import Read, TensorInfo

FLOATS = ("F64", "F32", "F16", "BF16")
OWN = ("bias", "_min", "_max")  # the ends of the names of a module's own parameters, such as a router's bias
# They round the activations or the cache while the model runs. llama.cpp has its own way with both.
RUN_TIME = frozenset(
    [f"{what}_{part}" for what in ("input", "output", "k", "v", "q") for part in ("scale", "zero_point")]
    + ["input_global_scale", "input_scale_ub", "activation_scale", "weight_activation_scale", "qscale_act"]
)


@dataclass(frozen=True)
class Quantized:
    """One quantized weight. This class itself stands for a scheme that only upstream may know."""

    name: str  # that it would have as floats
    parts: dict[str, TensorInfo]  # every tensor of the module, by the rest of its name
    config: dict[str, Any]  # the checkpoint's quantization config

    NEEDS: ClassVar[tuple[str, ...]] = ()  # the parts beside the weight
    MAY_HAVE: ClassVar[tuple[str, ...]] = ()

    @property
    def method(self) -> str | None:
        return self.config.get("quant_method")

    @property
    def weight(self) -> TensorInfo:
        return next(self.parts[part] for part in ("weight_packed", "qweight", "weight") if part in self.parts)

    def is_claimed(self) -> bool:
        """Whether the parts are this scheme's. No two schemes claim the same."""
        return False

    @property
    def scheme(self) -> str:
        return "other"

    @property
    def dtype(self) -> str:
        """To which the decoded values are rounded."""
        return "F32"

    @property
    def has_few_levels(self) -> bool:
        """Whether its values are integers of up to 4 bits, times a scale and plus an offset."""
        return False

    def measure(self) -> tuple[int, ...] | str:
        """The decoded shape. Or else what is wrong, in words that can follow the module's name."""
        return f"is quantized with {self.method}" if self.method else "holds integers, and no config says of what sort"

    def rows(self, read: Read, start: int, stop: int) -> Any:
        raise NotImplementedError

    def upstream_reads(self, keeps_fp8: bool) -> bool:
        """Whether it is left to upstream, which either gets it right or stops. With `auto`, that keeps FP8."""
        return type(self) is Quantized and self.method is not None

    def _checked(self) -> tuple[int, ...] | str:
        if missing := next((part for part in self.NEEDS if part not in self.parts), None):
            return f"is quantized as {self.scheme}, and lacks {{}}.{missing}"
        return self.measure()

    @property
    def shape(self) -> tuple[int, ...] | None:
        """None if it can't be decoded."""
        return None if isinstance(found := self._checked(), str) or self.strange else found

    @property
    def strange(self) -> str | None:
        """A part that the scheme doesn't account for."""
        known = (*self.NEEDS, *self.MAY_HAVE, *RUN_TIME)
        others = (part for part, info in self.parts.items() if info is not self.weight and not part.endswith(OWN))
        return next((part for part in others if part not in known), None)

    @property
    def fault(self) -> str | None:
        """Why it can't be decoded. {} stands for the module's name."""
        if isinstance(found := self._checked(), str):
            return found
        return self.strange and f"has {{}}.{self.strange}, which portkit doesn't know in {self.scheme}"


@cache
def table() -> tuple[type[Quantized], ...]:
    """Loaded only for a quantized checkpoint, since the files import numpy."""
    names = (each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_"))
    return tuple(importlib.import_module(f"{__name__}.{name}").SCHEME for name in names)
