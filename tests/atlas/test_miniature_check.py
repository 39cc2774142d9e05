"""The miniature and the loading check, which need no list of faults."""

import json
import os
import shutil

import pytest
import torch
import transformers as tf

import portkit
from portkit.atlas import miniature_check
from portkit.checkpoint import shrink
from portkit.conversion import write
from portkit.runtime import compiling
from portkit.system.cache import DiskCache
from tests.inputs import families, kinds, reported
from tests.support import SMOL, edit_json, mean_kl, published, tool

EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(miniature_check, "MINIATURES", DiskCache(str(tmp_path / "memos")))


@pytest.fixture
def make(tmp_path):
    def save(*arguments, **settings):
        torch.manual_seed(0)
        return reported.save(tmp_path / "model", model := reported.tiny(*arguments, **settings).eval()), model

    return save


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        (tf.OlmoeConfig, dict(EXPERTS, num_key_value_heads=4, clip_qkv=0.5), "clip_qkv = 0.5"),
        (tf.SmolLM3Config, dict(num_hidden_layers=4, no_rope_layer_interval=2, pad_token_id=0), "no_rope_layer"),
    ],
)
def test_a_setting_that_llama_cpp_ignores_is_named_and_nothing_is_written(family, settings, words, make, tmp_path):
    folder, model = make(family, **settings)
    with pytest.raises(portkit.InputError, match=f"doesn't follow the setting {words}.*--skip-check miniature"):
        portkit.convert(folder, outfile=tmp_path / "out/m.gguf")
    assert not list(tmp_path.glob("out/*"))
    for name in ("miniature", "settings"):  # the refusal was true, and its advice works
        forced = portkit.convert(
            folder, outtype="f32", outfile=tmp_path / "out/m.gguf", skip_checks=[name], verify=False
        )
    assert mean_kl(forced.path, model) > 1e-3 and forced.manifest.checks["miniature"].result == "failed"


def test_a_verdict_is_remembered_until_the_config_changes(make, tmp_path, monkeypatch):
    folder, _ = make(tf.Qwen3MoeConfig, **EXPERTS, norm_topk_prob=True)
    first = portkit.convert(folder, outfile=tmp_path, verify=False).manifest.checks["miniature"]
    monkeypatch.setattr(miniature_check, "_judge", lambda _: pytest.fail("it ran again"))
    assert first.result == "passed" and portkit.convert(folder, outfile=tmp_path).manifest.checks["miniature"] == first
    edit_json(folder / "config.json", norm_topk_prob=False)
    with pytest.raises(pytest.fail.Exception):
        portkit.convert(folder, outfile=tmp_path, overwrite=True)


@pytest.fixture
def smol():
    """Before the hub is mocked."""
    return published(SMOL)


def test_inspect_proves_a_hub_model_without_its_weights(smol, hub, run):
    hub.add_folder("org/smol", smol)
    done = run("inspect", "org/smol", "--prove", "--json")
    assert json.loads(done.out)["checks"]["miniature"]["result"] == "passed" and hub.served["model.safetensors"] < 2**17


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_moe", "gemma3_text", "deepseek_v3", "mamba2", "bamba", "qwen3_next"]
)
def test_a_published_size_narrows_to_a_valid_config_of_the_same_depth_and_vocabulary(family):
    real = tf.AutoConfig.for_model(family)
    small = type(real).from_dict(shrink.with_few_experts(shrink.narrow_config(real.to_dict())))
    with torch.device("meta"):
        counts = [tf.AutoModelForCausalLM.from_config(each).num_parameters() for each in (real, small)]
    assert (small.num_hidden_layers, small.vocab_size) == (real.num_hidden_layers, real.vocab_size)
    assert counts[1] < min(counts[0] / 10, 2e8)


def test_a_file_that_does_not_load_is_not_published(make, convert, tmp_path):
    folder, _ = make(tf.Qwen3Config, attention_bias=True)
    with pytest.raises(portkit.InputError, match=r"can't load .* Qwen3ForCausalLM: .*wrong number of tensors"):
        convert(folder)
    assert not list(tmp_path.glob("out/*"))
    for options in ({"skip_checks": ["loads"]}, {"without": ["rope_base"]}):
        forced = convert(folder, **options)
        assert forced.manifest.checks["loads"].result == "failed" and "can't load" in forced.warnings[0]


def test_a_tensor_that_the_converter_drops_is_missed(tmp_path, monkeypatch):
    kinds.bert(folder := tmp_path / "model", tf.BertForSequenceClassification, type_vocab_size=1, num_labels=1)
    select = write.select
    monkeypatch.setattr(write, "select", lambda known, checkpoint, _: select(known, checkpoint, ["classifier_head"]))
    with pytest.raises(portkit.InputError, match=r"leaves out bert\.pooler\.dense\.weight.*--skip-check leftovers"):
        portkit.convert(folder, outfile=tmp_path / "out/m.gguf")
    assert not list(tmp_path.glob("out/*"))


def test_a_tensor_that_the_runtime_loads_and_ignores_is_named(convert, tmp_path):
    settings = dict(attention_bias=True, mamba_d_ssm=128)
    model = families.build(folder := tmp_path / "model", "falcon_h1", **settings)
    result = convert(folder)
    assert result.manifest.checks["leftovers"].result == "limited" and ".bias" in result.warnings[0]
    assert mean_kl(result.path, model) > 1e-4


def test_without_the_runtime_no_build_starts_and_the_command_is_named(good, tmp_path, monkeypatch):
    monkeypatch.setattr(miniature_check, "built_runtime", lambda _: None)
    monkeypatch.setattr(compiling, "stream", lambda *_: pytest.fail("a build started"))
    checks = portkit.convert(good, outfile=tmp_path, verify=False).manifest.checks
    for name in ("miniature", "loads"):
        assert checks[name].result == "not run" and "`portkit upstream build`" in checks[name].reason


def test_a_cached_miniature_doesnt_outlive_its_runtime(good, tmp_path):
    class Steps(portkit.Reporter):
        def step(self, text):
            tried.append(text.startswith("Trying a miniature"))

    runtime = shutil.copytree(tool("llama-perplexity").parent, tmp_path / "bin", symlinks=True)
    for rebuilt, expected in [(True, True), (False, False), (True, True)]:
        with (runtime / "llama-perplexity").open("ab") as file:
            file.write(os.urandom(8 * rebuilt))
        tried = []
        portkit.convert(good, outfile=tmp_path / "m.gguf", runtime=runtime, verify=False, reporter=Steps())
        assert any(tried) == expected
