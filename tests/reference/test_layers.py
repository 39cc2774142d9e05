"""A model whose weights stay in the checkpoint computes what transformers does with all of them in memory."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from portkit.atlas import tiny_configs
from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.headers import read_tensors
from portkit.checkpoint.read import read_settings, with_weights
from portkit.checkpoint.source import open_source
from portkit.checks import SKIPPABLE, Findings
from portkit.reference import layers, lazy_weights, loading, miniature, modeling
from portkit.reference.predicting import predictions
from portkit.runtime.engine import Passages
from portkit.upstream.atlas import shipped_atlas
from tests.inputs import reported

PIECE = 512
# Dense, transposed and fused matrices, and each way of storing experts.
USUAL = ("llama", "gpt2", "mixtral", "qwen3_moe", "llama4_text", "dbrx", "granitemoe", "deepseek_v3", "mamba2")
FAMILIES = {
    name: entries[0].architecture for name, entries in shipped_atlas().families.items() if not entries[0].untried
}


@pytest.fixture
def reads(monkeypatch):
    """Makes the pieces tiny, and lists each read of a matrix as its name and its number of values."""
    seen, load = [], tensors.load

    def watched(info, *span):
        values = load(info, *span)
        seen.extend([(info.key, values.numel())] * (len(info.shape) > 1))
        return values

    monkeypatch.setattr(lazy_weights, "PIECE", PIECE)
    monkeypatch.setattr(tensors, "load", watched)
    return seen


def lazy_model(folder):
    findings = Findings(SKIPPABLE)
    return loading.load_model(with_weights(read_settings(open_source(folder), findings), findings), folder, False)


def saved_family(family, folder):
    (folder / "config.json").write_text("{}")
    named = Checkpoint(open_source(folder), {"architectures": [FAMILIES[family]]})
    checkpoint = tiny_configs.saved(replace(named, config=tiny_configs.tiny_config(named)))
    miniature.save(model := miniature.build(checkpoint, 0), checkpoint, folder)
    return model


def passages(count, length=24):
    return Passages(np.random.default_rng(0).integers(8, 200, (count, length)).tolist(), None, 0)


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.sweep] * (f not in USUAL)) for f in FAMILIES])
def test_each_family_gives_transformers_logits_and_reads_its_matrices_in_pieces(family, tmp_path, reads):
    whole, texts = saved_family(family, tmp_path), passages(2)
    model = lazy_model(tmp_path)
    if family == "youtu":  # transformers writes to its embeddings after loading them, so they stay in memory
        reads.clear()
    assert sum(count for _, count in reads) < 0.02 * whole.num_parameters()
    (found,) = predictions(model, [texts])
    for logits, ids in zip(found, texts.tokens, strict=True):
        with torch.no_grad():
            np.testing.assert_allclose(
                logits, modeling.outputs(whole, input_ids=torch.tensor([ids]))[0, :-1], atol=5e-3
            )
    # One expert, at the most: the embeddings alone have 65,536 values.
    assert max(count for _, count in reads) <= (4 * PIECE if family in ("llama", "gpt2", "mixtral") else 2**15)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_one_pass_over_the_weights_serves_texts_of_any_length(family, tmp_path, reads):
    saved_family(family, tmp_path)
    sizes = {info.key: info.count for info in read_tensors(tmp_path / "model.safetensors", "model.safetensors")}
    predictions(lazy_model(tmp_path), [passages(3, 2), passages(1, 40), passages(1).spread(4000)])
    totals = Counter()
    for name, count in reads:
        totals[name] += count
    assert totals and all(totals[name] <= sizes[name] for name in totals)


def test_a_tied_head_that_is_stored_twice_is_not_read_whole(tmp_path, reads):
    model = reported.tiny(tie_word_embeddings=True)
    reported.save(tmp_path, model)
    reported.write_weights(tmp_path, {name: each.clone() for name, each in model.state_dict().items()})
    ((logits,),) = predictions(lazy_model(tmp_path), [texts := passages(1)])
    np.testing.assert_allclose(logits, model(torch.tensor(texts.tokens)).logits[0, :-1].detach(), atol=1e-4)
    assert max(count for _, count in reads) <= PIECE


def test_a_failure_in_one_text_is_reported(tmp_path):
    reported.save(tmp_path, reported.tiny())
    with pytest.raises(loading.Unavailable, match="index out of range"):
        predictions(lazy_model(tmp_path), [passages(1), Passages([[1, 10**7]], None, 0)])


STEPS = (
    lambda t, a, b: t.transpose(a % t.ndim, b % t.ndim),
    lambda t, a, b: t.permute(*np.roll(range(t.ndim), a).tolist()),
    lambda t, a, b: t.select(a % t.ndim, b % t.shape[a % t.ndim] - t.shape[a % t.ndim] * (b > 2)) if t.ndim > 1 else t,
    lambda t, a, b: t.chunk(2, a % t.ndim)[-(b % 2)],
    lambda t, a, b: t[-a - 1 :: 1 + b % 2],
    lambda t, a, b: t.unbind(a % t.ndim)[-1] if t.ndim > 1 else t,
    lambda t, a, b: torch.cat([t, t.float().narrow(a % t.ndim, 0, 1)], a % t.ndim - t.ndim * (b % 2)),
    lambda t, a, b: torch.stack([t, t], a % (t.ndim + 1)),
    lambda t, a, b: t.reshape(math.gcd(t.numel(), a + 1), -1),
    lambda t, a, b: t.unsqueeze(a % t.ndim).expand(*[-1] * (a % t.ndim), 1 + b % 2, *[-1] * (t.ndim - a % t.ndim)),
    lambda t, a, b: t.contiguous().float(),
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    values, path = torch.arange(4.0 * 6 * 10).reshape(4, 6, 10).bfloat16(), tmp_path_factory.mktemp("one") / "t"
    save_file({"t": values}, path)
    return values, next(iter(read_tensors(path, "t.safetensors")))


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 5), st.integers(0, 5)), max_size=6), st.data())
def test_any_rows_of_a_rearranged_weight_are_torchs(stored, steps, data):
    expected, weight = stored[0], layers.lazy_weight("t", stored[1])
    for step, a, b in steps:
        expected, weight = step(expected, a, b), step(weight, a, b)
    start = data.draw(st.integers(0, len(expected) - 1))
    stop = data.draw(st.integers(start + 1, len(expected)))
    assert torch.equal(weight.recipe.rows(start, stop), expected[start:stop])
    assert torch.equal(weight + 0, expected)


def test_what_is_written_to_a_weight_stays(stored):
    weight, expected = torch.nn.Parameter(layers.lazy_weight("t", stored[1]).float()), stored[0].float()
    weight.data[1:3].mul_(2), expected[1:3].mul_(2)
    assert torch.equal(torch.ones(1, 6) @ weight[2].detach(), torch.ones(1, 6) @ expected[2])
    weight.data = torch.ones(3)
    assert weight.tolist() == [1, 1, 1]
