import pytest

import portkit
from tests.inputs import families
from tests.inputs.families import F, S
from tests.support import mean_kl, metadata

WRONG = ["settings", "metadata"]


def test_a_window_that_the_runtime_ignores_caps_the_context(convert, tmp_path):
    families.build(folder := tmp_path / "model", "mistral", sliding_window=1024, max_position_embeddings=4096)
    result = convert(folder, verify=True)
    assert metadata(result.path)["llama.context_length"] == 1024
    assert "sliding_window is 1,024" in result.warnings[0] and "1,024 instead of 4,096" in result.warnings[0]
    assert result.report.passed and result.report["range"].figures["position"] == 1023


@pytest.mark.parametrize(
    ("family", "settings", "said"),
    [
        ("starcoder2", dict(sliding_window=16), "sliding_window is 16, but llama.cpp's starcoder2 ignores it"),
        ("llama4_text", dict(attention_chunk_size=32, intermediate_size_mlp=64), "attention_chunk_size is 32"),
        ("exaone4", dict(sliding_window=1024, layer_types=[S, F]), "unless there are 64 layers"),
    ],
)
def test_a_window_that_no_cap_can_mend_is_refused_by_name(family, settings, said, convert, tmp_path):
    families.build(folder := tmp_path / "model", family, **settings)
    with pytest.raises(portkit.InputError, match=said):
        convert(folder)


@pytest.mark.parametrize(("family", "window"), [("mistral", 512), ("gemma2", 16)])
def test_a_harmless_or_honoured_window_changes_no_byte(family, window, convert, tmp_path):
    families.build(folder := tmp_path / "model", family, sliding_window=window)
    assert convert(folder).sha256 == convert(folder, without=["window_context", "window_pattern"]).sha256


@pytest.mark.parametrize(("family", "kinds"), [("gemma3_text", [S, F]), ("gemma3_text", [F, F]), ("gemma2", [F, F])])
def test_the_runtime_slides_in_the_layers_that_the_config_names(family, kinds, convert, tmp_path):
    model = families.build(folder := tmp_path / "model", family, sliding_window=16, layer_types=kinds)
    assert mean_kl(convert(folder, without=["window_pattern"], skip_checks=WRONG).path, model, bos=1) > 1e-2
    assert mean_kl(convert(folder).path, model, bos=1) <= 1e-4
