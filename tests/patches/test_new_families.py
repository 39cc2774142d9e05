"""Families whose converters expect the publisher's layout, as transformers saves them."""

import pytest
import torch
from transformers.models.phimoe import modeling_phimoe

import portkit
from tests.inputs import families, reported
from tests.support import edit_json, mean_kl, slow

INDEXER = dict(index_topk=32, index_head_dim=64, index_n_heads=16)
DOTS = dict(
    num_key_value_heads=4, shared_experts_intermediate_size=32, head_dim=32, swa_num_attention_heads=2,
    swa_num_key_value_heads=2, swa_q_lora_rank=48, swa_head_dim=48, swa_kv_lora_rank=48, swa_qk_nope_head_dim=32,
    swa_v_head_dim=16,
)  # fmt: skip
SETTINGS = {
    "flint": dict(num_hidden_layers=4),
    "mimo_v2_flash": dict(head_dim=24),
    "deepseek_v4": dict(INDEXER, num_hidden_layers=4, num_key_value_heads=1, head_dim=128, o_groups=2, o_lora_rank=32),
    "dots3_note_text": dict(INDEXER, **DOTS, num_hidden_layers=4),
}


@pytest.mark.parametrize(
    ("family", "patch"),
    [
        ("flint", "published_settings"),
        slow("mimo_v2_flash", "published_settings"),
        slow("deepseek_v4", "deepseek_v4_float_experts"),
        slow("dots3_note_text", "dots3_indexer_rotary"),
    ],
)
def test_it_is_proven_and_is_not_without_the_patch(family, patch, convert, tmp_path):
    model = families.build(folder := tmp_path / "model", family, **SETTINGS[family])
    families.write_tokenizer_with(folder, [*families.NAMED, "<|endofassistant|>"])
    assert mean_kl(convert(folder, verify=True).path, model) <= 1e-4
    assert convert(folder, outtype="q8_0", verify=True).report.passed
    with pytest.raises(portkit.PortkitError):
        convert(folder, verify=True, without=[patch])


@pytest.mark.sweep
def test_phimoe_differs_in_its_norms_and_its_router_and_in_nothing_else(convert, tmp_path, monkeypatch):
    def softmax_of_the_top_two(scores, *_, **__):
        weights, experts = scores.topk(2)
        return weights.softmax(-1), experts

    def rms_norm(norm, states):
        return torch.nn.functional.rms_norm(states, norm.normalized_shape, norm.weight, norm.eps) + norm.bias

    settings = dict(attention_bias=True, lm_head_bias=True, vocab_size=2000)
    model = families.build(folder := tmp_path / "model", "phimoe", **settings)
    tokenizer, pieces = reported.sentencepiece_tokenizer()
    tokenizer.save_pretrained(folder), (folder / "tokenizer.model").write_bytes(pieces)
    edit_json(folder / "config.json", original_max_position_embeddings=512)
    with pytest.raises(portkit.InputError, match="LayerNorm and SparseMixer"):
        portkit.convert(folder, outfile=tmp_path / "refused.gguf")
    path = convert(folder).path
    monkeypatch.setattr(modeling_phimoe, "sparsemixer", softmax_of_the_top_two)
    assert mean_kl(path, model, bos=1) > 1e-3
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", rms_norm)
    assert mean_kl(path, model, bos=1) <= 1e-4
