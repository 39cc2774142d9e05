"""imatrix, and the table of a plan."""

import re
from collections import defaultdict
from typing import Annotated

import typer

from portkit.cli.console import (
    NOTHING_WRITTEN,
    TARGET,
    Calibration,
    Json,
    MergeLora,
    Overwrite,
    PortSource,
    PreTokenizer,
    Revision,
    RuntimeDir,
    Skip,
    Subfolder,
    Trust,
    Verbose,
    print_json,
    print_rows,
    reporting,
    say,
)
from portkit.conversion.imatrix import imatrix as measure
from portkit.errors import size
from portkit.fitting.plan import Plan


def imatrix(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=TARGET)],
    calibration: Calibration = None,
    outfile: Annotated[
        str | None, typer.Option("--outfile", "-o", metavar="PATH", help="[default: NAME.imatrix.gguf]")
    ] = None,
    overwrite: Overwrite = False,
    source: PortSource = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    merge_lora: MergeLora = None,
    runtime: RuntimeDir = None,
    skip_check: Skip = None,
    pre_tokenizer: PreTokenizer = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure an importance matrix, on your text or on portkit's own."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        found = measure(
            target,
            outfile=outfile,
            overwrite=overwrite,
            calibration=calibration,
            source=source,
            revision=revision,
            subfolder=subfolder,
            merge_lora=merge_lora,
            skip_checks=skip_check or (),
            pre_tokenizer=pre_tokenizer,
            trust_remote_code=trust_remote_code,
            runtime=runtime,
            reporter=reporter,
        )
    if as_json:
        print_json(found)
        return
    idle = [("not reached", f"{layer}: experts {', '.join(map(str, each))}") for layer, each in found.unreached.items()]
    print_rows([("wrote", str(found.path)), ("tokens", f"{found.tokens:,}"), ("sha256", found.sha256), *idle])


def print_plan(plan: Plan) -> None:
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
    tried = [(each.name, size(each.size), f"{each.kl:.3g}", "" if i else "chosen") for i, each in enumerate(plan.tried)]
    for table in ([["layer", *columns], *rows], others, [("plan", "size", "mean KL", ""), *tried] * bool(tried)):
        print_rows(table)
        say()
