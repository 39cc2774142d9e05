"""No check may refuse what upstream converts correctly."""

import json
import shutil

import pytest
import torch
import transformers as tf
from huggingface_hub import hf_hub_download

import portkit
from tests.inputs import reported
from tests.support import edit_json, edit_weights, mean_kl, metadata, reference, tensor_bytes

COMMON = dict(reported.TINY, vocab_size=1024, bos_token_id=1, eos_token_id=2, pad_token_id=0)
GROUPED = dict(num_key_value_heads=2)
EXPERTS = dict(GROUPED, num_experts_per_tok=2)
DECODERS = {
    "mistral": GROUPED,
    "qwen2": GROUPED,
    "qwen3": dict(GROUPED, head_dim=32),
    "granite": dict(GROUPED, logits_scaling=2.0),
    "olmo2": GROUPED,
    "phi": {},
    "stablelm": GROUPED,
    "starcoder2": GROUPED,
    "cohere": dict(GROUPED, logit_scale=1.0),
    "smollm3": GROUPED,
    "mixtral": dict(EXPERTS, num_local_experts=4),
    "qwen2_moe": dict(EXPERTS, num_experts=4, moe_intermediate_size=32, shared_expert_intermediate_size=64),
    "qwen3_moe": dict(EXPERTS, num_experts=4, moe_intermediate_size=32, norm_topk_prob=True),
    "olmoe": dict(num_experts_per_tok=2, num_experts=4),
    "granitemoe": dict(EXPERTS, num_local_experts=4),
    "mamba": dict(time_step_rank=4),
    "gemma": dict(GROUPED, head_dim=16, vocab_size=2000),
    "phi3": dict(GROUPED, vocab_size=2000, original_max_position_embeddings=512),
}


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_converts_and_matches_transformers(family, tmp_path, convert):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **COMMON | DECODERS[family])
    model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tokenizer = reported.sentencepiece_tokenizer()[0] if config.vocab_size == 2000 else None
    result = convert(reported.save(tmp_path / "model", model, tokenizer))
    assert not result.warnings
    assert mean_kl(result.path, model, bos=1 if tokenizer else None) <= 1e-4


def test_gemma3_with_a_vision_tower(tmp_path, convert):
    text = dict(COMMON, **GROUPED, head_dim=16, vocab_size=2000, query_pre_attn_scalar=16)
    vision = dict(
        hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=56, patch_size=14
    )
    model = tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    ).eval()
    folder = reported.save(tmp_path / "model", model, reported.sentencepiece_tokenizer(tf.GemmaTokenizer, False)[0])
    assert mean_kl(convert(folder, mmproj=False).path, model, bos=1) <= 1e-4


def test_a_multimodal_model_converts_to_both_files(make_qwen, convert):
    folder, twin = make_qwen(quant="none", vision=True)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    assert mean_kl(convert(folder).path, reference(twin)) <= 1e-4
    projector = convert(folder, upstream_args=["--mmproj"]).path
    assert metadata(projector)["general.type"] == "mmproj" and "v.patch_embd.weight" in tensor_bytes(projector)


@pytest.mark.sweep
def test_an_encoder_decoder_keeps_its_own_head(convert, tmp_path):
    model = tf.T5ForConditionalGeneration(
        tf.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, vocab_size=32128)
    )
    model.lm_head.weight = torch.nn.Parameter(torch.randn(32128, 32))
    model.save_pretrained(tmp_path / "model")
    shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path / "model")
    edit_json(tmp_path / "model/config.json", n_positions=512, decoder_start_token_id=0)
    assert (
        tensor_bytes(convert(tmp_path / "model").path)["output.weight"][2]
        == model.lm_head.weight.detach().numpy().tobytes()
    )


def test_mxfp4_experts_are_not_taken_for_missing(tmp_path, convert):
    config = tf.GptOssConfig(**COMMON | GROUPED | {"intermediate_size": 64}, head_dim=16, num_local_experts=4)
    folder = reported.save(tmp_path / "model", tf.GptOssForCausalLM(config))

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.ones(experts, rows, columns // 32, 16, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full((experts, rows, columns // 32), 120, dtype=torch.uint8)

    edit_weights(folder / "model.safetensors", pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert tensor_bytes(convert(folder).path)["blk.0.ffn_down_exps.weight"][0] == "MXFP4"


def test_an_attention_scale_that_the_runtime_would_not_use_is_refused(case, convert):
    folder = case("gemma2_ok") / "model"
    edit_json(folder / "config.json", query_pre_attn_scalar=144)
    with pytest.raises(portkit.InputError, match="query_pre_attn_scalar to 144"):
        convert(folder)
