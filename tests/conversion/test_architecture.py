"""Checkpoints of a class that llama.cpp's converter lacks. RECIPE.md's test covers one with its own code."""

import pytest

import portkit
from tests.inputs import families
from tests.support import edit_json, edit_weights, mean_kl, slow, tensor_bytes

PIP = dict(architectures=["PipForCausalLM"], model_type="pip")


@pytest.mark.parametrize(
    ("family", "best"),
    [
        ("llama", "LlamaForCausalLM"),
        slow("qwen2", "Qwen2ForCausalLM"),
        slow("qwen3", "Qwen3ForCausalLM"),
        slow("mixtral", "MixtralForCausalLM"),
        slow("granite", "GraniteForCausalLM"),
        slow("gpt_neox", "GPTNeoXForCausalLM"),
        slow("deepseek_v3", "DeepseekV3ForCausalLM"),
    ],
)
def test_the_refusal_names_the_class_that_fits_and_that_one_converts_it(family, best, convert, tmp_path):
    more = dict(num_key_value_heads=4) if family == "deepseek_v3" else {}
    model = families.build(folder := tmp_path / "model", family, num_hidden_layers=5, **more)
    edit_json(folder / "config.json", **PIP)
    (problem,) = portkit.inspect(folder).problems
    assert f"best first: {best} (would ignore no setting)" in problem and f"--architecture {best}" in problem
    result = convert(folder, architecture=best, verify=True)
    assert mean_kl(result.path, model) <= 1e-4 and result.manifest.architecture == best
    assert portkit.verify(result.path, source=folder, architecture=best).passed


def test_an_ignored_setting_is_named_and_refused_if_nothing_can_judge_it(llama, good_gguf, convert):
    edit_json(llama / "config.json", **PIP, logit_gain=2.0, use_rope=False)
    with pytest.raises(
        portkit.InputError, match=r"LlamaForCausalLM would ignore logit_gain.*use_rope .*--skip-check settings"
    ):
        convert(llama, architecture="LlamaForCausalLM", verify=True)
    forced = convert(llama, architecture="llamaforcausallm", skip_checks=["settings"])
    assert tensor_bytes(forced.path) == tensor_bytes(good_gguf)
    with pytest.raises(portkit.InputError, match=r"no class LamaForCausalLM. Did you mean LlamaForCausalLM"):
        convert(llama, architecture="LamaForCausalLM")


@pytest.mark.sweep
def test_a_class_of_transformers_is_its_own_reference(convert, tmp_path):
    families.build(folder := tmp_path / "model", "helium")  # a Llama whose RoPE pairs other columns
    with pytest.raises(portkit.InputError, match="LlamaForCausalLM"):
        convert(folder)
    with pytest.raises(portkit.ConversionError, match="first diverge at layer 0"):
        convert(folder, architecture="LlamaForCausalLM", verify=True)


@pytest.mark.sweep
def test_the_nearest_classes_are_named_if_none_fits(llama, hub):
    edit_json(llama / "config.json", **PIP)
    edit_weights(llama / "model.safetensors", lambda ts: {n.replace("o_proj", "mix"): t for n, t in ts.items()})
    hub.add_folder("someone/pip", llama)
    (problem,) = portkit.inspect("someone/pip").problems
    assert "The nearest: LlamaForCausalLM (differs in self_attn.mix.weight" in problem


@pytest.mark.sweep
def test_a_backbone_whose_tensors_have_the_prefix_already(convert, tmp_path):
    model = families.build(folder := tmp_path / "model", "mistral", tie_word_embeddings=True, sliding_window=None)
    edit_json(folder / "config.json", architectures=["MistralModel"])
    assert mean_kl(convert(folder).path, model) <= 1e-4
