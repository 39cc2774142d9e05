import json
import os
import pickle

import numpy as np
import pytest
import torch
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import save

from portkit import InputError
from portkit.checkpoint import headers
from portkit.checkpoint.card import card_text, clean_card, front_matter
from portkit.checkpoint.settings import retyped
from portkit.checkpoint.source import Source

pytestmark = pytest.mark.quick
SHAPES = st.dictionaries(st.text("ab.é", min_size=1), st.lists(st.integers(0, 3), max_size=3), min_size=1, max_size=4)


def test_counts_become_integers_and_other_numbers_stay():
    saved = {
        "hidden_size": 64.0,
        "eos_token_id": [1.0, 2],
        "rope_theta": 1e4,
        "rms_norm_eps": "1e-05",
        "r": "8",
        "scale": 2.0,
    }
    assert json.dumps(retyped(saved, "f")) == json.dumps(
        saved | {"hidden_size": 64, "eos_token_id": [1, 2], "rms_norm_eps": 1e-5, "r": 8}
    )


def test_a_switch_saved_as_text_is_read_as_a_switch():
    saved = {"use_parallel_residual": "False", "attention_bias": "true", "eos_token": "false"}
    assert retyped(saved, "f") == {"use_parallel_residual": False, "attention_bias": True, "eos_token": "false"}


def test_too_many_tensors_are_refused_unparsed(tmp_path):
    header = b'"data_offsets"' * (headers.MAX_TENSORS + 1)
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(InputError, match="more tensors than the limit"):
        headers.read_tensors(tmp_path / "m.safetensors", "m.safetensors")


@given(SHAPES, st.data())
def test_headers_agree_with_safetensors_and_any_cut_is_refused(tmp_path, shapes, data):
    arrays = {name: np.full(shape, i, np.float32) for i, (name, shape) in enumerate(shapes.items())}
    path, raw = tmp_path / "m.safetensors", save(arrays)
    path.write_bytes(raw)
    found = {t.key: (t.shape, raw[t.offset : t.offset + 4 * t.count]) for t in headers.read_tensors(path, path.name)}
    assert found == {name: (array.shape, array.tobytes()) for name, array in arrays.items()}
    path.write_bytes(raw[: data.draw(st.integers(0, len(raw) - 1))])
    with pytest.raises(InputError, match=r"m\.safetensors"):
        headers.read_tensors(path, path.name)


@given(st.integers(0, 70), st.binary(min_size=1, max_size=3))
@example(save({"a": np.ones((2, 3), np.float32)}).index(b"2,3"), b"9")  # random noise seldom leaves valid JSON
def test_a_damaged_header_is_refused_or_still_fits_its_file(tmp_path, at, noise):
    path, raw = tmp_path / "m.safetensors", save({"a": np.ones((2, 3), np.float32)})
    path.write_bytes(raw[:at] + noise + raw[at + len(noise) :])
    try:
        assert all(t.offset + t.nbytes <= len(raw) for t in headers.read_tensors(path, path.name))
    except InputError as error:
        assert "m.safetensors" in str(error)


def test_pickled_code_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(InputError, match="would run code"):
        headers.read_tensors(tmp_path / "pytorch_model.bin", "pytorch_model.bin")
    assert not (tmp_path / "ran").exists()


def test_a_card_keeps_its_words_and_drops_what_is_empty():
    card = "---\nlanguage: [en, no]\nlicense:\n- mit\n- other\nversion: 1.0\ntags:\n---\nbody"
    fields = {"language": ["en", "no"], "license": "mit,other", "version": "1.0"}
    assert front_matter(card) == (fields, "body")
    assert yaml.safe_load(clean_card(card, Source(())).split("---")[1]) == fields


@given(st.text("ab:-[], \n#'1é"))
def test_a_rewritten_card_holds_the_same_fields(front):
    try:
        fields, _ = front_matter(f"---\n{front}\n---\nbody")
    except InputError as error:
        assert "README.md" in str(error)
    else:
        assert front_matter(card_text(fields, "body"))[0] == fields
