"""Without the runtime, the atlas stands in for the miniature."""

import pytest

import portkit
from portkit.atlas import miniature_check
from portkit.system.cache import DiskCache
from tests.inputs import families
from tests.support import DoesNotRun, edit_json, mean_kl, slow

MHA = dict(num_key_value_heads=4)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=128)


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """Converts as if the runtime weren't there."""
    monkeypatch.setattr(miniature_check, "built_runtime", lambda _: None)
    return lambda folder, **options: portkit.convert(
        folder, outtype="f32", outfile=tmp_path / "out/m.gguf", verify=False, **options
    )


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("olmoe", dict(MHA, clip_qkv=0.5), "doesn't follow the setting clip_qkv = 0.5"),
        ("qwen3", dict(attention_bias=True), "can't run a file with the setting attention_bias = true"),
        ("smollm3", dict(num_hidden_layers=4, no_rope_layer_interval=2), "no_rope_layer_interval = 2"),
        slow("smollm3", dict(num_hidden_layers=4, no_rope_layers=[0, 1, 1, 1]), "no_rope_layers"),
        slow("mamba2", dict(num_heads=8, n_groups=2, time_step_limit=[0.0, 0.005]), "time_step_limit"),
        slow("llama4_text", dict(num_hidden_layers=4, floor_scale=8, attn_scale=1.0), "floor_scale to 8"),
        slow("deepseek_v2", dict(MHA, rope_parameters=YARN), "mscale_all_dim"),
    ],
)
def test_a_known_fault_is_refused_by_name_and_truly(family, settings, words, unbuilt, tmp_path):
    model = families.build(folder := tmp_path / "model", family, **settings)
    with pytest.raises(portkit.InputError, match=words):
        unbuilt(folder)
    assert not list(tmp_path.glob("out/*"))
    forced = unbuilt(folder, skip_checks=["settings"])
    assert forced.manifest.checks["settings"].result == "failed"
    try:
        assert mean_kl(forced.path, model) > 1e-4
    except DoesNotRun:
        assert "can't run" in words


def test_inspect_knows_the_same_faults(tmp_path):
    families.build(folder := tmp_path / "model", "olmoe", **MHA, clip_qkv=0.5)
    assert "clip_qkv = 0.5" in portkit.inspect(folder).problems[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("olmoe", dict(MHA, clip_qkv=1e4)),
        slow("deepseek_v2", dict(MHA, rope_parameters=YARN | dict(mscale=0.707, mscale_all_dim=0.707))),
    ],
)
def test_a_setting_that_does_no_harm_here_is_let_through(family, settings, unbuilt, tmp_path):
    model = families.build(folder := tmp_path / "model", family, **settings)
    assert mean_kl((result := unbuilt(folder)).path, model) <= 1e-4 and not result.warnings


def test_the_miniature_is_spared_only_where_the_atlas_has_tried_each_setting(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(miniature_check, "MINIATURES", DiskCache(str(tmp_path / "memos")))
    monkeypatch.setattr(miniature_check, "_judge", lambda _: pytest.fail("it ran"))
    assert portkit.convert(llama, outfile=tmp_path).manifest.checks["miniature"].reason == miniature_check.COVERED
    edit_json(llama / "config.json", attention_bias=True, mlp_bias=True)  # each alone was tried
    families.build(lite := tmp_path / "lite", "deepseek_v2", **MHA, q_lora_rank=None, num_hidden_layers=27)
    for folder in (llama, lite):  # the runtime knows the second by its depth
        with pytest.raises(pytest.fail.Exception):
            portkit.convert(folder, outfile=tmp_path, overwrite=True)
