"""Defines the command `imatrix`, and prints the plan that --fit chose."""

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
        result = portkit.imatrix(target, reporter=reporter, **options)
    if as_json:
        print_json(result)
        return
    rows = [("not reached", f"{layer}: experts {', '.join(map(str, ids))}") for layer, ids in result.unreached.items()]
    print_rows([("wrote", str(result.path)), ("tokens", f"{result.tokens:,}"), ("sha256", result.sha256), *rows])


def print_plan(plan: FitPlan) -> None:
    """Print a plan's tensor types, with a row per layer and a column per kind of weight, and the plans tried."""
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
