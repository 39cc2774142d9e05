"""A failure of upstream's converter is laid at the right door."""

import pytest
import torch

import portkit
from tests.inputs import families
from tests.support import edit_weights

WRONG = ["settings", "metadata"]


def test_a_tensor_that_the_model_needs_is_named_with_its_setting(convert, tmp_path):
    families.build(folder := tmp_path / "model", "phi", qk_layernorm=True)
    with pytest.raises(portkit.InputError, match=r"needs it \(qk_layernorm = True\), so llama.cpp is at fault"):
        convert(folder, skip_checks=WRONG)


def test_a_leftover_tensor_can_be_dropped_as_advised(llama, convert):
    edit_weights(llama / "model.safetensors", lambda tensors: tensors | {"model.norm.stray": torch.ones(1, 64)})
    with pytest.raises(portkit.InputError, match="save the weights without it"):
        convert(llama)
    edit_weights(llama / "model.safetensors", lambda tensors: {k: v for k, v in tensors.items() if "stray" not in k})
    assert convert(llama).path.exists()


def test_an_assertion_shows_its_condition_and_the_setting(convert, tmp_path):
    families.build(folder := tmp_path / "model", "gemma3_text", attn_logit_softcapping=2.0)
    with pytest.raises(portkit.ConversionError, match=r"requires `hparams.*has attn_logit_softcapping = 2.0"):
        convert(folder, skip_checks=WRONG)


def test_a_key_that_is_there_is_not_asked_for(convert, tmp_path):
    sizes = dict(head_dim=24, num_key_value_heads=1, swa_num_key_value_heads=2, swa_head_dim=24, swa_v_head_dim=16)
    layers = dict(swa_num_attention_heads=4, hybrid_layer_pattern=[0, 1], moe_layer_freq=[0, 1], topk_method="noaux_tc")
    families.build(folder := tmp_path / "model", "mimo_v2_flash", **sizes, **layers, partial_rotary_factor=0.334)
    with pytest.raises(portkit.ConversionError, match="has partial_rotary_factor, but the converter looks for it else"):
        convert(folder, skip_checks=WRONG, without=["published_settings"])
