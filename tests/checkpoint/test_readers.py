import codecs
import json
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

from portkit import InputError, gguf_file, text
from portkit.checkpoint import headers
from portkit.checkpoint.card import clean_card, front_matter
from portkit.checkpoint.settings import retyped
from tests.support import gguf_py, metadata, read_gguf

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
DOCUMENTS = st.dictionaries(
    st.text(), st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)
)
ENCODINGS = [
    ("utf-8", b""),
    ("utf-8", codecs.BOM_UTF8),
    ("utf-16-le", codecs.BOM_UTF16_LE),
    ("utf-16-be", codecs.BOM_UTF16_BE),
    ("utf-16-le", b""),
]
SHAPES = st.dictionaries(st.text("ab.é", min_size=1), st.lists(st.integers(0, 3), max_size=3), min_size=1, max_size=4)


@given(DOCUMENTS, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n"]))
def test_json_reads_the_same_however_it_was_saved(document, encoding, newline):
    data = encoding[1] + json.dumps(document, indent=1, ensure_ascii=False).replace("\n", newline).encode(encoding[0])
    assert text.parse_object(text.decode(data, "f.json"), "f.json") == document


@given(st.binary() | st.text('{}[]",:1e- ').map(str.encode))
def test_any_bytes_give_an_object_or_an_error_that_names_the_file(data):
    try:
        assert isinstance(text.parse_object(text.decode(data, "f.json"), "f.json"), dict)
    except InputError as error:
        assert "f.json" in str(error)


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


@pytest.mark.parametrize("depth", [text.MAX_NESTING + 1, 10**6])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(InputError, match="nested past the limit"):
        text.parse_json("[" * depth + "]" * depth, "f.json")


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "config.json").touch()
    os.truncate(tmp_path / "config.json", 2**40)
    with pytest.raises(InputError, match="past the limit"):
        text.read_text(tmp_path / "config.json")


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
def test_a_damaged_header_is_refused_or_still_fits_its_file(tmp_path, at, noise):
    path, raw = tmp_path / "m.safetensors", save({"a": np.ones((2, 3), np.float32)})
    path.write_bytes(raw[:at] + noise + raw[at + len(noise) :])
    try:
        assert all(
            t.offset + t.count * headers.BITS[t.dtype] // 8 <= len(raw) for t in headers.read_tensors(path, path.name)
        )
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


@given(st.text("ab:-[], \n#'1é"))
def test_a_cleaned_card_holds_the_same_fields(front):
    try:
        fields, _ = front_matter(card := f"---\n{front}\n---\nbody")
    except InputError as error:
        assert "README.md" in str(error)
    else:
        assert front_matter(clean_card(card))[0] == fields


def test_the_gguf_reader_agrees_with_upstreams(good_gguf):
    header = gguf_file.read_header(good_gguf)
    assert header.metadata == metadata(good_gguf)
    theirs = [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in read_gguf(good_gguf).tensors
    ]
    assert [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in header.tensors] == theirs


def test_the_gguf_reader_knows_every_type_of_the_pin():
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf_py().GGML_QUANT_SIZES.items()}
    assert theirs.items() <= gguf_file.tensor_types().items()


@given(st.integers(0, 1500), st.binary(min_size=1, max_size=8))
def test_a_damaged_gguf_is_refused_or_still_fits_its_file(good_gguf, tmp_path, at, noise):
    raw = good_gguf.read_bytes()
    (tmp_path / "m.gguf").write_bytes(raw[:at] + noise + raw[at + len(noise) :])
    try:
        assert gguf_file.read_header(tmp_path / "m.gguf").end <= len(raw)
    except InputError as error:
        assert "m.gguf" in str(error)
