"""Decodes MLX's affine scheme: levels packed along each row, and a scale and a bias for each group."""

from typing import Any

from portkit.checkpoint.model import Read
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import MISFIT, fields


class Mlx(Quantized):
    MAY_HAVE = ("scales", "biases")

    def is_claimed(self) -> bool:
        return self.weight.dtype == "U32" and "weight" in self.parts

    @property
    def settings(self) -> dict[str, Any]:
        """This module's settings. A mixed-precision config has an entry for each module that differs."""
        entry = self.config.get(self.name.removesuffix(".weight"))
        return {"group_size": 64, "bits": 4, "mode": "affine"} | (entry if isinstance(entry, dict) else self.config)

    @property
    def scheme(self) -> str:
        return f"MLX {self.settings['bits']}-bit"

    @property
    def has_few_levels(self) -> bool:
        return self.settings["bits"] in (2, 3, 4)

    def measure(self) -> tuple[int, ...] | str:
        if (mode := self.settings["mode"]) != "affine":
            return f"is quantized in MLX's mode {mode}, and portkit knows only affine"
        if missing := next((part for part in self.MAY_HAVE if part not in self.parts), None):
            return f"is quantized by MLX, and lacks {{}}.{missing}"
        (*rows, words), bits, size = self.weight.shape, self.settings["bits"], self.settings["group_size"]
        if bits not in range(2, 9) or type(size) is not int or size <= 0:
            return f"is quantized by MLX with bits = {bits} and group_size = {size}, which portkit doesn't know"
        groups = (*rows, 32 * words / bits / size)
        fits = all(self.parts[part].shape == groups for part in self.MAY_HAVE)
        return (*rows, 32 * words // bits) if fits else f"{MISFIT} at bits = {bits} and group_size = {size}"

    def rows(self, read: Read, start: int, stop: int) -> Any:
        words, scales, biases = (read(self.parts[part], slice(start, stop)) for part in ("weight", *self.MAY_HAVE))
        levels = fields(words, self.settings["bits"]).reshape(*scales.shape, -1)
        return (levels * scales[..., None] + biases[..., None]).reshape(len(words), -1)


SCHEME = Mlx
