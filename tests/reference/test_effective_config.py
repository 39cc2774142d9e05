"""The settings that portkit reads for a config are those that transformers runs it with."""

import pytest
import transformers as tf

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.source import open_source
from portkit.reference import effective_config

pytestmark = pytest.mark.quick


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return lambda **config: Checkpoint(open_source(tmp_path), config)


def test_a_setting_that_the_config_leaves_out_has_transformers_default(checkpoint):
    gemma = checkpoint(model_type="gemma2", architectures=["Gemma2ForCausalLM"], hidden_size=64)
    assert effective_config.setting(gemma, "hidden_size") == 64
    assert effective_config.setting(gemma, "final_logit_softcapping") == tf.Gemma2Config().final_logit_softcapping
    assert effective_config.windowed_layers(gemma) == [
        kind != "full_attention" for kind in tf.Gemma2Config().layer_types
    ]


def test_an_unknown_key_or_model_type_has_no_value(checkpoint):
    assert effective_config.setting(checkpoint(model_type="llama"), "no_such_key") is None
    assert effective_config.setting(checkpoint(model_type="no_such_model", hidden_size=8), "hidden_size") is None


def test_the_old_spelling_of_rotary_settings_is_read_as_the_new_one(checkpoint):
    old = checkpoint(model_type="llama", rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2.0})
    assert effective_config.rope(old).items() >= {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}.items()
