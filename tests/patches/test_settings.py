"""Settings that llama.cpp's graphs can express, and that its converter loses."""

import pytest
import torch

import portkit
from tests.inputs import families, reported
from tests.support import DoesNotRun, mean_kl, metadata

WRONG = ["settings", "metadata"]
MHA, TIED = dict(num_key_value_heads=4), dict(tie_word_embeddings=True)
HYBRID = dict(layer_types=["mamba", "attention"], shared_intermediate_size=48)
SHARING = dict(num_hidden_layers=30, num_kv_shared_layers=10, hidden_size_per_layer_input=256, sliding_window=16)
LONGROPE = dict(rope_type="longrope", short_factor=[1 + i / 8 for i in range(8)], long_factor=[2.0] * 8, factor=2.0)
KDA = dict(kda_layers=[1], full_attn_layers=[2], head_dim=16, num_heads=4, short_conv_kernel_size=4)
PUBLISHED = dict(scoring_func="sigmoid", first_k_dense_replace=1)
GEMMA4 = dict(layer_types=[families.S, families.F], global_head_dim=32, hidden_size_per_layer_input=16)


def rope(**settings):
    usual = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=128)
    return dict(rope_parameters=usual | settings)


def case(patch, family, *, quick=False, **settings):
    return pytest.param(patch, family, settings, id=f"{patch}-{family}", marks=() if quick else pytest.mark.sweep)


@pytest.mark.parametrize(
    ("patch", "family", "settings"),
    [
        case("afmoe_route_norm", "afmoe", num_hidden_layers=4, mup_enabled=True),
        case("bamba_rotary", "bamba", attn_layer_indices=[1], quick=True),
        case("bigcode_multi_head", "gpt_bigcode", multi_query=False, num_key_value_heads=4),
        case("constant_settings", "glm", rms_norm_eps=0.25),
        case("constant_settings", "phi"),
        case("constant_settings", "mpt", layer_norm_epsilon=0.25, max_seq_len=512),
        case("latent_rotary_halves", "deepseek_v3", **MHA, rope_interleave=False, quick=True),
        case("latent_rotary_halves", "deepseek_v3", **MHA, rope_interleave=False, q_lora_rank=None),
        case("required_biases", "gpt_neox", attention_bias=False),
        case("required_biases", "bamba", attn_layer_indices=[1], mamba_conv_bias=False),
        case("shared_expert_length", "ernie4_5_moe", moe_num_experts=8, moe_k=2, moe_num_shared_experts=1),
        case("effective_settings", "cohere2", num_hidden_layers=4, logit_scale=1.0, quick=True),
        case("expert_gating", "deepseek_v3", **MHA, quick=True),
        case("expert_gating", "dots1", **MHA, n_shared_experts=2),
        case("expert_layers", "glm4_moe_lite", **MHA, rms_norm_eps=1e-6),
        case("falcon_multi_query", "falcon", quick=True),
        case(
            "final_softcap", "gemma4_text", **GEMMA4, num_experts=None, initializer_range=0.4, tie_word_embeddings=False
        ),
        case("glm_rotary_share", "solar_open", first_k_dense_replace=0, intermediate_size=128),
        case("granite_layer_kinds", "granitemoehybrid", **HYBRID, quick=True),
        case("granite_positions", "granitemoehybrid", **HYBRID, position_embedding_type="rope"),
        case("query_rank", "deepseek_v3", **MHA, q_lora_rank=None),
        case("required_biases", "starcoder2", use_bias=False, quick=True),
        case("required_head", "olmo2", **TIED, quick=True),
        case("required_head", "gpt_neox", **TIED),
        case("rope_frequencies", "llama", **rope(beta_fast=4.0, truncate=False), quick=True),
        case("rope_frequencies", "granite", **rope(**LONGROPE, original_max_position_embeddings=256)),
        case("rope_magnitude", "llama", **rope(attention_factor=1.0), quick=True),
        case("rope_magnitude", "qwen2", **rope(mscale=2.0, mscale_all_dim=2.0)),
        case("saved_names", "kimi_linear", **MHA, q_lora_rank=None, linear_attn_config=KDA, **PUBLISHED),
        case("saved_names", "param2moe"),
        case("architecture_case", "mpt", max_seq_len=512),
    ],
)
def test_with_its_patch_a_model_matches_transformers(patch, family, settings, convert, tmp_path):
    model = families.build(folder := tmp_path / "model", family, **settings)
    try:
        unpatched = mean_kl(convert(folder, without=[patch], skip_checks=WRONG).path, model, bos=families.bos(model))
    except (DoesNotRun, portkit.PortkitError):
        unpatched = 1
    assert mean_kl(convert(folder).path, model, bos=families.bos(model)) <= 1e-4 < unpatched


@pytest.mark.parametrize(
    ("family", "settings", "patches"),
    [
        (
            "llama",
            rope(beta_fast=32.0, attention_factor=1.138629) | TIED,
            "rope_frequencies rope_magnitude required_head",
        ),
        ("deepseek_v2", MHA, "expert_gating expert_layers query_rank architecture_case"),
    ],
)
def test_a_healthy_checkpoint_keeps_its_bytes(family, settings, patches, convert, tmp_path):
    families.build(folder := tmp_path / "model", family, **settings)
    assert convert(folder).sha256 == convert(folder, without=patches.split()).sha256


def test_a_falcon_has_its_own_context_length(convert, tmp_path):
    families.build(folder := tmp_path / "model", "falcon", max_position_embeddings=8192)
    assert metadata(convert(folder).path)["falcon.context_length"] == 8192


def test_routing_that_the_runtime_fixes_is_refused_by_name(convert, tmp_path):
    families.build(folder := tmp_path / "model", "qwen2_moe", norm_topk_prob=True)
    with pytest.raises(portkit.InputError, match="sets norm_topk_prob to True"):
        convert(folder)


def test_a_backbone_without_its_untied_head_is_refused_by_name(convert, tmp_path):
    folder = reported.save(tmp_path / "model", (model := reported.tiny()).model)
    with pytest.raises(portkit.InputError, match=r"lm_head\.weight is missing"):
        convert(folder)
    assert convert(reported.save(tmp_path / "whole", model)).path.exists()


@pytest.mark.sweep
def test_layers_that_share_a_cache_get_stand_ins(convert, tmp_path):
    model = families.build(folder := tmp_path / "model", "gemma3n_text", **SHARING, initializer_range=0.05)
    with torch.no_grad():  # the runtime's sparsity divides by n - 1, which thirty wild, narrow layers would amplify
        for name, tensor in model.named_parameters():
            tensor *= 0.25 if name.endswith("q_norm.weight") or ("post_" in name and "norm" in name) else 1
    model.save_pretrained(folder)
    with pytest.raises((DoesNotRun, portkit.PortkitError)):
        mean_kl(convert(folder, without=["shared_cache_tensors"], skip_checks=WRONG).path, model, bos=1)
    with pytest.raises(portkit.InputError, match="sets intermediate_size to 128"):
        convert(folder)
    assert mean_kl(convert(folder, skip_checks=WRONG).path, model, bos=1) <= 1e-4
