"""Reads which operations each llama.cpp backend supports, from the tables in llama.cpp's docs/ops."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from portkit.errors import InputError
from portkit.upstream.quirks import unlisted_unsupported_op

NARROWING = ("type", "mode", "v", "n_dims")  # the parameters that narrow down a table's test cases, in order
SPELLINGS = {"mtl": "metal", "gpuopencl": "opencl", "htp": "hexagon"}  # devices that aren't named after their table


class Backend:
    def __init__(self, tree: Path, device: str) -> None:
        tables = {path.stem.lower(): path for path in (tree / "docs/ops").glob("*.csv")}
        name = device.lower().rstrip("0123456789")
        if not (table := tables.get(SPELLINGS.get(name, name))):
            known = ", ".join(sorted(path.stem for path in tables.values()))
            raise InputError(f"llama.cpp has no table of operations for {device}. --device takes: {known}.")
        self.name = table.stem
        self.trials: dict[str, list[tuple[dict[str, str], bool]]] = defaultdict(list)
        with table.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                parameters = re.findall(r"(\w+)=(\w+)", row["op_params"])
                kind = next((value for key, value in parameters if key.startswith("type")), "")
                self.trials[row["op_name"]].append((dict(parameters) | {"type": kind}, row["supported"] == "1"))

    def lacks(self, operation: Mapping[str, object]) -> str | None:
        """Describe the operation if none of the table's closest test cases is supported, or else return None."""
        trials, matched = self.trials.get(str(operation["op"]), []), list[str]()
        for key in NARROWING:
            if not trials or not any(supported for _, supported in trials):
                break
            if closer := [trial for trial in trials if trial[0].get(key) == str(operation.get(key))]:
                trials, matched = closer, [*matched, f"{key}={operation[key]}"]
        if not trials or any(supported for _, supported in trials):
            return unlisted_unsupported_op(self.name, operation)
        return f"{operation['op']} ({', '.join(matched)})" if matched else str(operation["op"])

    def matrix_types(self) -> dict[str, bool]:
        kinds = dict.fromkeys(parameters["type"] for parameters, _ in self.trials["MUL_MAT"])
        return {kind.lower(): not self.lacks({"op": "MUL_MAT", "type": kind}) for kind in kinds}
