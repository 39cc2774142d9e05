"""imatrix, and the table of a plan."""

import re
from collections import defaultdict
from typing import Any

import portkit
from portkit.cli.console import NOTHING_WRITTEN, echo, print_json, print_rows, reporting
from portkit.cli.flags import Json, TargetArgument, Verbose, with_flags
from portkit.errors import format_size
from portkit.quantization.plan import FitPlan


@with_flags(portkit.imatrix)
def imatrix(target: TargetArgument, as_json: Json = False, verbose: Verbose = False, **options: Any) -> None:
    """Measure an imatrix (importance matrix), on your text or on portkit's own."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        found = portkit.imatrix(target, reporter=reporter, **options)
    if as_json:
        print_json(found)
        return
    idle = [("not reached", f"{layer}: experts {', '.join(map(str, each))}") for layer, each in found.unreached.items()]
    print_rows([("wrote", str(found.path)), ("tokens", f"{found.tokens:,}"), ("sha256", found.sha256), *idle])


def print_plan(plan: FitPlan) -> None:
    """A row for each layer, and a column for each kind of matrix."""
    layers: dict[int, dict[str, str]] = defaultdict(dict)
    others = []
    for name, kind in plan.types.items():
        if match := re.fullmatch(r"blk\.(\d+)\.(.*)\.weight", name):
            layers[int(match[1])][match[2]] = kind
        else:
            others.append((name, kind))
    columns = sorted({column for layer in layers.values() for column in layer})
    rows = [[str(number), *(layers[number].get(column, "") for column in columns)] for number in sorted(layers)]
    tried = [
        (each.name, format_size(each.size), f"{each.kl:.3g}", "" if i else "chosen")
        for i, each in enumerate(plan.tried)
    ]
    for table in ([["layer", *columns], *rows], others, [("plan", "size", "mean KL", ""), *tried] * bool(tried)):
        print_rows(table)
        echo()
