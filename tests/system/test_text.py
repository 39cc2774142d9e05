import codecs
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from portkit import InputError
from portkit.system import text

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
    ("utf-16-be", b""),
    ("utf-32-le", codecs.BOM_UTF32_LE),
    ("utf-32-be", codecs.BOM_UTF32_BE),
]


@given(DOCUMENTS, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n"]))
def test_json_reads_the_same_however_it_was_saved(document, encoding, newline):
    data = encoding[1] + json.dumps(document, indent=1, ensure_ascii=False).replace("\n", newline).encode(encoding[0])
    assert text.parse_object(text.decode(data, "f.json"), "f.json") == document


@pytest.mark.quick
@given(st.binary() | st.text('{}[]",:1e- ').map(str.encode))
def test_any_bytes_give_an_object_or_an_error_that_names_the_file(data):
    try:
        assert isinstance(text.parse_object(text.decode(data, "f.json"), "f.json"), dict)
    except InputError as error:
        assert "f.json" in str(error)


@pytest.mark.quick
@pytest.mark.parametrize("depth", [text.MAX_NESTING + 1, 10**6])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(InputError, match="nested past the limit"):
        text.parse_json("[" * depth + "]" * depth, "f.json")


@pytest.mark.quick
def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "config.json").touch()
    os.truncate(tmp_path / "config.json", 2**40)
    with pytest.raises(InputError, match="past the limit"):
        text.read_text(tmp_path / "config.json")
