"""Parses a target size, and chooses a type for each tensor so that the total fits it."""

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


def choose_types_within_budget(options: Mapping[str, list[Option]], budget: int) -> dict[str, Option]:
    """Choose an option for each tensor, greedily by loss saved per byte. The smallest ones must fit `budget`."""
    chosen = {name: min(each, key=lambda option: (option.size, option.loss)) for name, each in options.items()}
    remaining = budget - sum(option.size for option in chosen.values())
    queue: list[tuple[float, str, int]] = []

    def queue_best_upgrade(name: str) -> None:
        current = chosen[name]
        upgrades = [
            ((option.loss - current.loss) / (option.size - current.size), name, number)
            for number, option in enumerate(options[name])
            if 0 < option.size - current.size <= remaining and option.loss < current.loss
        ]
        if upgrades:
            heapq.heappush(queue, min(upgrades))

    for name in options:
        queue_best_upgrade(name)
    while queue:
        _, name, number = heapq.heappop(queue)
        if (extra := options[name][number].size - chosen[name].size) <= remaining:
            chosen[name], remaining = options[name][number], remaining - extra
        queue_best_upgrade(name)
    return chosen
