"""llama.cpp computes the same when each weight is read only as it is needed."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from portkit.atlas.workbench import Workbench
from portkit.checkpoint import Checkpoint
from portkit.conversion.context import new_context
from portkit.conversion.target import resolve_target
from portkit.events import SILENT
from portkit.options import Options
from portkit.pipeline.verifying import source_reference
from portkit.runtime import probe
from portkit.runtime.binaries import open_runtime
from portkit.runtime.engine import Passages
from portkit.system.worker import Worker
from portkit.upstream.atlas import shipped_atlas
from tests.inputs import families
from tests.support import read_gguf

USUAL = ("llama", "gpt2", "qwen3_moe", "deepseek_v3", "mamba2")
FAMILIES = {name: entries[0].architecture for name, entries in shipped_atlas().families.items() if entries[0].followed}
TEXT = Passages([list(range(10, 50))], None, 0)


@pytest.fixture(scope="module")
def bench(good):
    context = source_reference(new_context(resolve_target(good, Options()), Options())).original.context
    return Workbench(context, open_runtime(None, SILENT)).portable()


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.sweep] * (f not in USUAL)) for f in FAMILIES])
def test_each_family_gives_the_same_logits_for_several_texts_in_step(family, bench, tmp_path):
    call = (
        f"__import__('runpy').run_path({str(Path(__file__).with_name('paged_miniature.py'))!r})['largest_difference']"
    )
    arguments = (Checkpoint(bench.context.source.source, {"architectures": [FAMILIES[family]]}), bench, tmp_path)
    difference = Worker(bench.context.tree).run(eval, f"{call}(*arguments)", {"arguments": arguments})
    if difference is None and family not in USUAL:
        pytest.skip("Its default miniature doesn't run.")
    assert difference < 1e-3


@pytest.mark.parametrize("outtype", ["q8_0", "q4_0", "bf16"])
def test_a_quantized_file_runs_as_it_does_when_loaded(outtype, convert, tmp_path, monkeypatch):
    families.build(tmp_path / "moe", "qwen3_moe", norm_topk_prob=True)
    gguf = convert(tmp_path / "moe", outtype=outtype).path
    monkeypatch.setattr(probe, "PIECE", 1)
    engine = open_runtime(None, SILENT).engine(tmp_path)
    loaded, paged, in_f32 = (
        each.run(gguf, TEXT)[0].scores.of(0) for each in (engine, replace(engine, paged=True), engine.in_f32())
    )
    assert np.abs(paged - loaded).mean() < 3 * np.abs(in_f32 - loaded).mean() < 0.2 * np.abs(loaded).mean()


def test_a_feed_is_asked_for_each_weight_once_and_its_failure_ends_the_run(good_gguf, tmp_path):
    engine, asked = open_runtime(None, SILENT).engine(tmp_path), []
    longer = Passages([list(range(10, 700))], None, 680)
    assert all(
        each.scores for each, _ in engine.in_f32(lambda name, _: asked.append(name)).run_all(good_gguf, [TEXT, longer])
    )
    assert sorted(asked) == sorted(each.name for each in read_gguf(good_gguf).tensors)
    with pytest.raises(ZeroDivisionError):
        engine.in_f32(lambda name, _: 1 / ("blk.1" not in name)).run(good_gguf, TEXT)
