import shutil

import pytest

import portkit
from tests.inputs import kinds
from tests.support import published, read_gguf, runtime_tokens, setting, source_tokens

MASKED = "The<extra_id_0> walks in<extra_id_1> park"


@pytest.mark.sweep
@pytest.mark.parametrize("repo", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_published_t5_keeps_its_sentinels_and_is_proven(repo, convert):
    result = convert(folder := published(repo), strict=True)
    assert result.report["logits"].figures["mean_kl"] < 1e-4 and result.usage.kind == "encoder-decoder"
    assert runtime_tokens(result.path, MASKED, "--no-bos") == source_tokens(folder, MASKED)


def test_a_t5_is_proven_through_both_halves(convert, tmp_path):
    right = convert(folder := kinds.t5(tmp_path / "model"), strict=True).path
    assert runtime_tokens(right, MASKED, "--no-bos") == source_tokens(folder, MASKED)
    assert portkit.verify(convert(folder, without=["t5_output_scale"]).path, source=folder)["logits"].status == "failed"
    setting("t5.attention.layer_norm_rms_epsilon", 1.0)(
        reader := read_gguf(shutil.copy(right, tmp_path / "m.gguf"), "r+")
    )
    reader.data.flush()
    assert "In the encoder: " in portkit.verify(tmp_path / "m.gguf", source=folder)["logits"].detail


@pytest.mark.sweep
def test_a_t5_port_is_locked(hub, run, tmp_path):
    hub.add_folder("org/t5", kinds.t5(tmp_path / "model"))
    for words in (("new", port := tmp_path / "port", "--source", "org/t5"), ("lock", port), ("reproduce", port)):
        assert (done := run(*words)).code == 0, done.err
