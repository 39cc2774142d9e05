"""Reads a size, and spends it."""

import heapq
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from pydantic import ByteSize, TypeAdapter

from portkit.errors import InputError

SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18}) *(bpw|[kmgt]i?b?|b|bytes|)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Size:
    amount: Fraction  # bytes, or bits for each weight
    per_weight: bool

    @classmethod
    def parse(cls, text: str) -> "Size":
        if not (match := SIZE.fullmatch(text.strip())):
            raise InputError(f"{text} is not a size. --fit takes bytes, or a figure such as 4.5GB, 800MiB or 4.25bpw.")
        unit = match[2].lower()
        if unit == "bpw":
            return cls(Fraction(match[1]), True)
        unit = unit[0] if unit == "bytes" else unit.removesuffix("b") + "b"
        return cls(Fraction(match[1]) * TypeAdapter(ByteSize).validate_python(f"1{unit}"), False)

    def in_bytes(self, weights: int) -> int:
        return int(self.amount * weights / 8 if self.per_weight else self.amount)


@dataclass(frozen=True)
class Option:
    type: str
    size: int
    loss: float


def spend(options: Mapping[str, list[Option]], budget: int) -> dict[str, Option]:
    """One for each tensor, within the budget, which must hold the smallest. Each byte goes where it gains most."""
    chosen = {name: min(each, key=lambda option: (option.size, option.loss)) for name, each in options.items()}
    left = budget - sum(option.size for option in chosen.values())
    queue: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        steps = [
            ((option.loss - now.loss) / (option.size - now.size), name, number)
            for number, option in enumerate(options[name])
            if 0 < option.size - now.size <= left and option.loss < now.loss
        ]
        if steps:
            heapq.heappush(queue, min(steps))

    for name in options:
        offer(name)
    while queue:
        _, name, number = heapq.heappop(queue)
        if (extra := options[name][number].size - chosen[name].size) <= left:
            chosen[name], left = options[name][number], left - extra
        offer(name)
    return chosen
