import pytest
import torch
import transformers as tf

import portkit
from tests.inputs import reported
from tests.support import GPT2, PYTHIA, REVISIONS, SMOL, DoesNotRun, edit_json, mean_kl, metadata, published, reference


@pytest.fixture
def make_gpt2(tmp_path):
    def make(**settings):
        torch.manual_seed(0)
        sizes = dict(n_embd=64, n_layer=2, n_head=4, n_positions=256, vocab_size=1024, initializer_range=0.15)
        return reported.save(tmp_path / "gpt2", tf.GPT2LMHeadModel(tf.GPT2Config(**sizes, eos_token_id=2, **settings)))

    return make


@pytest.mark.parametrize("repo", [PYTHIA, GPT2, SMOL])
@pytest.mark.sweep
def test_published_models_match_transformers(repo, convert):
    result = convert(repo, revision=REVISIONS[repo])
    assert result.manifest.source.revision == REVISIONS[repo]
    assert mean_kl(result.path, reference(published(repo))) <= 1e-4


@pytest.mark.parametrize(
    ("repo", "patch", "error"), [(PYTHIA, "neox_rotary", "rotary_pct"), (GPT2, "gpt2_masks", "h.0.attn.bias")]
)
def test_without_its_patch_a_published_model_fails(repo, patch, error, convert):
    with pytest.raises(portkit.PortkitError, match=error):
        convert(published(repo), without=[patch])


def test_a_new_gpt2_has_no_n_ctx_and_may_have_n_inner(make_gpt2, convert):
    folder = make_gpt2(n_inner=96)
    with pytest.raises(portkit.ConversionError, match="n_ctx"):
        convert(folder, without=["gpt2_context"])
    with pytest.raises(DoesNotRun):
        mean_kl(convert(folder, without=["feed_forward_length"]).path, reference(folder))
    assert mean_kl(convert(folder).path, reference(folder)) <= 1e-4


def test_a_healthy_gpt2_is_the_same_without_the_patches(make_gpt2, convert):
    folder = make_gpt2(n_ctx=256)
    assert (
        convert(folder).sha256 == convert(folder, without=["gpt2_context", "gpt2_masks", "feed_forward_length"]).sha256
    )


def test_neox_with_another_share_and_base(case, convert):
    folder = case("neox_resaved") / "model"
    edit_json(
        folder / "config.json",
        rope_parameters={"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
    )
    model = reference(folder)
    assert mean_kl(convert(folder).path, model) <= 1e-4
    assert mean_kl(convert(folder, without=["rope_base"]).path, model) > 4e-3


@pytest.mark.sweep
def test_under_transformers_4_an_old_neox_is_healthy_and_a_new_one_is_mended(case, convert, transformers_4):
    folder = case("neox_resaved") / "model"
    under_5 = convert(folder)
    transformers_4()
    assert convert(folder).sha256 == under_5.sha256
    assert metadata(convert(folder, without=["neox_rotary"]).path)["gptneox.rope.dimension_count"] == 4
    edit_json(folder / "config.json", drop=["rope_parameters"], rotary_pct=0.5)
    assert convert(folder, without=["neox_rotary"]).sha256 == under_5.sha256


def test_a_rope_base_that_upstream_writes_is_left_alone(good, convert):
    result = convert(good)
    assert "rope_base" not in result.patches
    assert result.sha256 == convert(good, without=["rope_base"]).sha256
