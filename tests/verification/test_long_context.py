"""Faults that show only far into a text, and where the layers part."""

import pytest
import torch
import transformers as tf

import portkit
from tests.inputs import reported
from tests.support import edit_json, failed, setting

WRONG = ["settings", "metadata"]  # to be skipped, for a file that is wrong on purpose


def gemma2(folder, **settings):
    torch.manual_seed(0)
    tokenizer = reported.sentencepiece_tokenizer(tf.GemmaTokenizer, False)[0]
    return reported.save(
        folder, reported.tiny_gemma(tf.Gemma2Config, max_position_embeddings=2048, **settings), tokenizer
    )


def test_a_window_of_256_in_a_file_that_says_512_fails(convert, spoil, tmp_path):
    folder = gemma2(tmp_path / "model", sliding_window=256, layer_types=["sliding_attention", "full_attention"])
    right = convert(folder, verify=True)
    assert right.report["range"].figure == "512 tokens, rope to position 2,047"
    report = portkit.verify(spoil(right.path, setting("gemma2.attention.sliding_window", 512)), source=folder)
    assert failed(report) == {"settings", "metadata", "range"} and "layer 0" in report["range"].detail


@pytest.mark.parametrize("within_reach", [True, False])
def test_a_window_that_the_file_lacks_fails(within_reach, convert, tmp_path, monkeypatch):
    if not within_reach:
        monkeypatch.setattr("portkit.verification.long_context.WORK", 10**8)
    folder = reported.save(
        tmp_path / "m", reported.tiny(tf.MistralConfig, sliding_window=1024, max_position_embeddings=4096)
    )
    report = portkit.verify(convert(folder, without=["window_context"], skip_checks=WRONG).path, source=folder)
    assert failed(report) == {"settings", "metadata", *["range"] * within_reach}
    assert "sliding window is missing, and the config says 1024" in report["settings"].detail
    assert ("would take too long" in report["range"].detail) != within_reach


def test_a_window_that_is_switched_off_is_no_fault(convert, tmp_path):
    folder = reported.save(tmp_path / "model", reported.tiny(tf.Qwen2Config))
    edit_json(folder / "config.json", sliding_window=64, use_sliding_window=False, drop=["layer_types"])
    assert convert(folder, strict=True).report.passed


def test_far_positions_show_a_rope_that_short_texts_hide(convert, tmp_path):
    rope = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    rope["original_max_position_embeddings"] = 65536
    torch.manual_seed(0)
    folder = reported.save(tmp_path / "model", reported.tiny(max_position_embeddings=2**19, rope_parameters=rope))
    right = convert(folder, verify=True)
    assert right.report["range"].figures["position"] >= 65536
    edit_json(folder / "config.json", rope_parameters=dict(rope_type="default", rope_theta=5e5))
    unscaled = convert(folder).path
    edit_json(folder / "config.json", rope_parameters=rope)
    assert failed(portkit.verify(unscaled, source=folder)) == {"range"}


def test_the_first_layer_that_parts_is_named(convert, tmp_path):
    """llama.cpp slides in every other layer, unless the file says otherwise."""
    kinds = ["sliding_attention", "full_attention", "full_attention", "full_attention"]
    folder = gemma2(tmp_path / "model", sliding_window=16, num_hidden_layers=4, layer_types=kinds)
    wrong = convert(folder, without=["window_pattern"], skip_checks=WRONG).path
    check = portkit.verify(wrong, source=folder)["logits"]
    errors = check.figures["layer_errors"]
    assert (
        check.status == "failed" and "first diverge at layer 2" in check.detail and errors[1] < 1e-3 < 1e-2 < errors[2]
    )


def test_a_fault_after_the_layers_is_placed_there(convert, spoil, tmp_path):
    gguf = convert(folder := gemma2(tmp_path / "model", final_logit_softcapping=30.0)).path
    report = portkit.verify(spoil(gguf, setting("gemma2.final_logit_softcapping", 1.0)), source=folder)
    assert "No layer diverges" in report["logits"].detail and "final_logit_softcapping is 1" in report["logits"].detail
