"""`convert-lora` proves an adapter on its base, or else on a miniature."""

import json
import shutil

import pytest
import torch
import transformers as tf

import portkit
from tests.inputs import reported
from tests.support import edit_weights


@pytest.fixture
def plain(tmp_path):
    return lambda adapter, **options: portkit.convert_lora(adapter, outfile=tmp_path / "out/lora.gguf", **options)


def config_of(base):
    (folder := base.with_name("config only")).mkdir()
    shutil.copy(base / "config.json", folder)
    return folder


@pytest.mark.parametrize(("has_weights", "verdict"), [(True, "proven"), (False, "proven on a miniature")])
def test_a_wrong_scale_is_caught_either_way(has_weights, verdict, case, plain, tmp_path):
    folder = case("lora_rslora")
    base = folder / "base" if has_weights else config_of(folder / "base")
    with pytest.raises(portkit.ConversionError, match="not the same model"):
        plain(folder / "adapter", base=base, without=["lora_alpha"])
    assert not list(tmp_path.glob("out/*"))
    assert plain(folder / "adapter", base=base).manifest.verdict == verdict
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["lora.gguf", "lora.gguf.manifest.json"]


def test_an_untrained_adapter_is_right_to_change_nothing(case, plain):
    folder = case("lora_ok")
    edit_weights(
        folder / "adapter/adapter_model.safetensors", lambda all: [v.zero_() for k, v in all.items() if "lora_B" in k]
    )
    result = plain(folder / "adapter", base=folder / "base")
    assert result.manifest.verdict == "proven" and "all zero" in result.warnings[0]


def test_saved_embeddings_are_compared_with_a_base_on_the_hub(case, plain, hub, tmp_path):
    hub.add_folder("org/base", (folder := case("lora_embedding")) / "base")
    with pytest.raises(portkit.InputError, match="a hub id or a folder with weights"):
        plain(folder / "adapter", base=config_of(folder / "base"), verify=False)
    assert plain(folder / "adapter", base="org/base").manifest.verdict == "proven on a miniature"
    edit_weights(
        folder / "adapter/adapter_model.safetensors",
        lambda all: [v.add_(0.1) for k, v in all.items() if "embed_tokens.base_layer" in k],
    )
    with pytest.raises(portkit.InputError, match=r"embed_tokens.base_layer.weight, which differs.*Merge it"):
        plain(folder / "adapter", base="org/base", verify=False)


def test_a_token_that_only_the_adapter_has_is_refused(case, plain):
    reported.write_small_tokenizer(adapter := (folder := case("lora_ok")) / "adapter")
    (adapter / "added_tokens.json").write_text('{"<think>": 1024}')
    with pytest.raises(portkit.InputError, match=r"token \(<think>\).*Merge it"):
        plain(adapter, base=folder / "base", verify=False)


def test_a_converter_that_counts_the_tokens_needs_no_tokenizer_for_its_miniature(plain, tmp_path):
    reported.save_adapter(tmp_path, reported.tiny_gemma(tf.Gemma3TextConfig))
    assert plain(tmp_path / "adapter", base=config_of(tmp_path / "base")).manifest.verdict == "proven on a miniature"


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["lora_fused_qkv", "lora_embedding"])
def test_other_targets_are_proven_on_their_base(name, case, plain):
    assert plain((folder := case(name)) / "adapter", base=folder / "base").report["adapter"].status == "passed"


@pytest.mark.sweep
def test_a_large_base_needs_only_its_config(plain, tmp_path):
    torch.manual_seed(0)
    model = reported.tiny(tf.Qwen3Config, hidden_size=1024, num_attention_heads=16, head_dim=64, num_hidden_layers=6)
    reported.save_adapter(tmp_path, model, layers_to_transform=[1, 4])
    result = plain(tmp_path / "adapter", base=config_of(tmp_path / "base"))
    assert json.loads(result.manifest_path.read_text())["verdict"] == "proven on a miniature"
