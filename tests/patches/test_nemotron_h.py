import json

import pytest

import portkit
from tests.inputs import nemotron
from tests.support import BEFORE_LORA_RENAME, BEFORE_NVFP4_FIX, DoesNotRun, edit_json, mean_kl, metadata, reference


@pytest.mark.parametrize("kind", nemotron.KINDS)
def test_every_dialect_matches_transformers(kind, make_nemotron, convert):
    folder = make_nemotron(kind)
    result = convert(folder)
    assert metadata(result.path)["general.architecture"] == ("nemotron_h_moe" if "moe" in kind else "nemotron_h")
    assert mean_kl(result.path, reference(folder)) <= 1e-4


@pytest.mark.parametrize("commit", [BEFORE_LORA_RENAME, BEFORE_NVFP4_FIX])
@pytest.mark.parametrize("kind", ["dense-v5", "moe-v5"])
@pytest.mark.sweep
def test_older_commits_match_too(kind, commit, make_nemotron, convert):
    folder = make_nemotron(kind)
    assert mean_kl(convert(folder, upstream=commit).path, reference(folder)) <= 1e-4


@pytest.mark.parametrize("kind", ["dense", "dense-stale", "dense-v5", "moe-v5"])
def test_transformers_4_gives_the_same_bytes(kind, make_nemotron, convert, transformers_4):
    folder = make_nemotron(kind)
    under_5 = convert(folder)
    transformers_4()
    assert convert(folder).sha256 == under_5.sha256


@pytest.mark.parametrize("patch", ["nemotron_h_dense", "nemotron_h_layer_kinds"])
def test_without_the_patch_a_dense_model_does_not_load(patch, make_nemotron, convert):
    folder = make_nemotron("dense")
    with pytest.raises(DoesNotRun):
        mean_kl(convert(folder, without=[patch], skip_checks=["metadata"]).path, reference(folder))


def test_the_unloadable_file_is_refused_even_without_the_patch(make_nemotron, convert):
    with pytest.raises(portkit.InputError, match="experts and no expert tensor"):
        convert(make_nemotron("dense"), without=["nemotron_h_dense"])


def test_a_healthy_mixture_is_the_same_without_the_patches(make_nemotron, convert):
    folder = make_nemotron("moe")
    names = ["dense", "layer_kinds", "head_size", "epsilon", "native_layout"]
    assert convert(folder).sha256 == convert(folder, without=[f"nemotron_h_{name}" for name in names]).sha256


@pytest.mark.parametrize("stale", [{}, {"head_dim": 128}])
def test_a_head_size_other_than_the_default(stale, make_nemotron, convert):
    folder = make_nemotron("dense", attention_head_dim=64)
    edit_json(folder / "config.json", **stale)
    model = reference(folder, head_dim=64)
    assert mean_kl(convert(folder).path, model) <= 1e-4
    with pytest.raises(DoesNotRun):
        mean_kl(convert(folder, without=["nemotron_h_head_size"]).path, model)


def test_the_epsilon_is_the_one_that_transformers_uses(make_nemotron, convert):
    folder, key = make_nemotron("dense", layer_norm_epsilon=0.25), "nemotron_h.attention.layer_norm_rms_epsilon"
    assert metadata(convert(folder, without=["nemotron_h_epsilon"]).path)[key] == pytest.approx(1e-5)
    assert mean_kl(convert(folder).path, reference(folder)) <= 1e-4


def test_stacked_experts_in_the_native_layout(make_nemotron, convert, tmp_path):
    original, folder = make_nemotron("moe"), tmp_path / "native"
    model = reference(original)
    model.save_pretrained(folder, save_original_format=False)
    nemotron.copy_tokenizer(original, folder)
    with pytest.raises(portkit.PortkitError):
        convert(folder, without=["nemotron_h_native_layout"])
    assert mean_kl(convert(folder).path, model) <= 1e-4


@pytest.mark.parametrize("version", [4, 5])
def test_promised_experts_that_the_tensors_lack_are_refused(version, make_nemotron, convert, transformers_4):
    folder = make_nemotron("dense-stale")
    edit_json(folder / "config.json", hybrid_override_pattern="MEM*EME")
    if version == 4:
        transformers_4()
    with pytest.raises(portkit.InputError, match="expert"):
        convert(folder)


def test_the_4b_port_converts_other_weights_to_q8_0(make_nemotron, convert):
    folder = make_nemotron("dense-stale")
    result = convert("nemotron_h_4b_base", source=folder, outtype=None)
    assert json.loads(result.manifest_path.read_text())["outtype"] == "q8_0"
    assert mean_kl(result.path, reference(folder)) <= 2e-2


def test_the_port_refuses_another_family(good, convert):
    with pytest.raises(portkit.InputError, match="is for nemotron_h models"):
        convert("nemotron_h_4b_base", source=good)
