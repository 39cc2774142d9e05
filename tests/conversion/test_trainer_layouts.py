import json
import os

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import portkit
from tests.inputs import reported
from tests.support import ROOT, cli, edit_json, edit_weights, mean_kl, metadata, slow, tensor_bytes


@pytest.mark.parametrize(
    "head", ["v_head.summary", slow("value_head"), slow("medusa_head.0.linear"), slow("model.v_head")]
)
def test_a_head_that_transformers_ignores_is_left_out(head, llama, good_gguf, convert):
    extra = torch.nn.Linear(64, 1).state_dict(prefix=f"{head}.")
    edit_weights(llama / "model.safetensors", lambda tensors: tensors | extra)
    result = convert(llama, verify=True)
    assert tensor_bytes(result.path) == tensor_bytes(good_gguf) and head in result.warnings[0]
    with pytest.raises(portkit.InputError, match="Can not map"):
        convert(llama, without=["ignored_heads"])


def test_a_stray_tensor_inside_the_model_is_no_head(llama, convert):
    edit_weights(llama / "model.safetensors", lambda tensors: tensors | {"model.norm.smoothing": torch.ones(64)})
    with pytest.raises(portkit.InputError, match="smoothing"):
        convert(llama)


@pytest.mark.parametrize("name", ["FSDPLlamaForCausalLM", "AutoModelForCausalLMWithValueHead", slow("OptimizedModule")])
def test_a_wrappers_class_name_yields_to_the_model_type(name, llama, good_gguf, convert):
    edit_json(llama / "config.json", architectures=[name])
    result = convert(llama, verify=True)
    assert result.report.complete and name in result.warnings[0]
    assert result.path.read_bytes() == good_gguf.read_bytes()


@pytest.mark.quick
def test_a_zero3_save_that_was_not_gathered_is_refused(case, convert, convert_lora):
    base, adapter = (folder := case("lora_ok")) / "base", folder / "adapter"
    for file in (adapter / "adapter_model.safetensors", base / "model.safetensors"):
        edit_weights(file, lambda tensors: {k: v if v.ndim == 1 else v.new_empty(0) for k, v in tensors.items()})
    for run in (lambda: convert(base), lambda: convert_lora(adapter, base=base)):
        with pytest.raises(portkit.InputError, match=r"are empty.*gather.*zero_to_fp32"):
            run()


@pytest.fixture
def mistral(tmp_path):
    """A folder in Mistral's own layout, and the same model in transformers."""
    torch.manual_seed(0)
    model, folder = reported.tiny(tf.MistralConfig, vocab_size=2000, sliding_window=None), tmp_path / "mistral"
    folder.mkdir()
    sizes = dict(dim=64, n_layers=2, head_dim=16, hidden_dim=128, n_heads=4, n_kv_heads=2, vocab_size=2000)
    (folder / "params.json").write_text(json.dumps(sizes | dict(norm_eps=1e-6, rope_theta=1e4)))
    (folder / "tokenizer.model.v3").write_bytes(reported.sentencepiece_tokenizer()[1])
    modules = dict(q_proj="wq", k_proj="wk", v_proj="wv", o_proj="wo", gate_proj="w1", down_proj="w2", up_proj="w3")
    modules |= dict(self_attn="attention", mlp="feed_forward", embed_tokens="tok_embeddings", lm_head="output")
    modules |= dict(input_layernorm="attention_norm", post_attention_layernorm="ffn_norm")
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates pairs, and transformers halves
            tensor = tensor.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        tensors[".".join(modules.get(part, part) for part in name.split(".") if part != "model")] = tensor.contiguous()
    save_file(tensors, folder / "consolidated.safetensors")
    return folder, model.eval()


@pytest.mark.parametrize("flags", [[], ["--mistral-format"]])
def test_mistrals_layout_without_a_context_length_is_refused(flags, mistral, convert):
    with pytest.raises(portkit.InputError, match="no max_position_embeddings"):
        convert(mistral[0], upstream_args=flags)


@pytest.mark.parametrize(
    "stated", [{"max_position_embeddings": 512}, slow({"max_seq_len": 4096, "sliding_window": 512})]
)
@pytest.mark.sweep
def test_mistrals_layout_converts_without_flags(stated, mistral, convert, tmp_path):
    folder, model = mistral
    edit_json(folder / "params.json", **stated)
    with pytest.raises(portkit.ConversionError, match="pip install mistral-common"):
        convert(folder)
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT / ".venv/formats"), os.environ.get("PYTHONPATH", "")])}
    done = cli(
        "convert", folder, "--no-verify", "--outtype", "f32", "--outfile", output := tmp_path / "out.gguf", env=path
    )
    assert not done.returncode, done.stderr
    assert metadata(output)["llama.context_length"] == 512 and mean_kl(output, model, bos=1) <= 1e-4
