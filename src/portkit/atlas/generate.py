"""Generates atlas.json and docs/architectures.md by surveying every architecture that llama.cpp converts."""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.atlas import verdicts
from portkit.atlas.survey import Survey
from portkit.atlas.workbench import Workbench, with_stand_in_tokenizer
from portkit.checkpoint import Checkpoint
from portkit.checkpoint.source import Source
from portkit.conversion.context import new_context
from portkit.conversion.target import Target
from portkit.errors import InputError
from portkit.events import SILENT, Reporter
from portkit.options import Options
from portkit.runtime.binaries import open_runtime
from portkit.system import worker
from portkit.system.machine import cores
from portkit.system.workspace import workspace, write_atomically
from portkit.upstream.atlas import ATLAS_FILE, Atlas, shipped_atlas
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

if TYPE_CHECKING:
    from portkit.atlas import tiny_configs
else:
    tiny_configs = worker.module("portkit.atlas.tiny_configs")

TOKENS = 1024


@contextmanager
def workbench(reporter: Reporter = SILENT) -> Iterator[Workbench]:
    os.environ["GGML_NO_BACKTRACE"] = "1"  # many trials abort, and each would start a debugger
    with workspace() as scratch:
        tokenizer_only = with_stand_in_tokenizer(Checkpoint(Source((), scratch), {}), TOKENS, scratch)
        context = new_context(Target(tokenizer_only.source), Options(verify=False), reporter)
        context = replace(context, source=tokenizer_only, checkpoint=tokenizer_only, tree=ensure_tree(pin(), reporter))
        yield Workbench(context, open_runtime(None, reporter), checked=True)


def generate_atlas(reporter: Reporter = SILENT, only: Collection[str] = ()) -> Atlas:
    """Run the survey and return the atlas. With `only`, rerun just those model types and keep the other entries."""
    with workbench(reporter) as bench:
        version, architectures, classes = bench.run(tiny_configs.architectures, {})
        if unknown := set(only) - classes.keys():
            raise InputError(
                f"The atlas has no model type {min(unknown)}. `portkit architectures --json` shows each one's."
            )
        if only and (shipped_atlas().commit, shipped_atlas().transformers) != (pin(), version):
            raise InputError("The atlas is of another llama.cpp or transformers. Name no model type, to try them all.")
        chosen = {family: name for family, name in classes.items() if family in only or not only}
        families, pool = dict(shipped_atlas().families) if only else {}, ThreadPoolExecutor(min(cores(), 8))
        try:
            surveys = pool.map(lambda name: Survey(bench, name).entries(), chosen.values())
            for done, (family, entries) in enumerate(zip(chosen, surveys, strict=True), 1):
                families[family] = entries
                reporter.progress("Trying each setting", done, len(chosen), "model types")
        finally:
            pool.shutdown(cancel_futures=True)
    return Atlas(commit=pin(), transformers=version, architectures=architectures, families=families)


def write_atlas(atlas: Atlas, root: Path) -> list[Path]:
    """Write the atlas and its docs page into the clone at `root`, and return their paths."""
    atlas.write(data := root / "src/portkit/upstream" / ATLAS_FILE.name)
    page = root / "docs/architectures.md"
    write_atomically(page, verdicts.render_page(atlas, page.read_text(encoding="utf-8")))
    return [data, page]
