import io
import struct
from operator import attrgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from portkit import InputError
from portkit.gguf_file.header import parse_header, read_header
from portkit.gguf_file.types import tensor_type
from tests.support import gguf_py, metadata, read_gguf

pytestmark = pytest.mark.quick


def test_the_gguf_reader_agrees_with_upstreams(good_gguf):
    header = read_header(good_gguf)
    assert header.metadata == metadata(good_gguf)
    theirs = [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in read_gguf(good_gguf).tensors
    ]
    assert [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in header.tensors] == theirs


def test_the_gguf_reader_knows_every_type_of_the_pin():
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf_py().GGML_QUANT_SIZES.items()}
    assert theirs == {number: attrgetter("name", "block", "block_bytes")(tensor_type(number)) for number in theirs}


@given(st.integers(-1200, 1500), st.binary(min_size=1, max_size=8))
def test_a_damaged_gguf_is_refused_or_still_fits_its_file(good_gguf, tmp_path, at, noise):
    raw = good_gguf.read_bytes()
    if at < 0:  # in the table of tensors, which ends the header
        at += raw.index(b"blk.1.ffn_up.weight")
    (tmp_path / "m.gguf").write_bytes(raw[:at] + noise + raw[at + len(noise) :])
    try:
        assert read_header(tmp_path / "m.gguf").end <= len(raw)
    except InputError as error:
        assert "m.gguf" in str(error)


@pytest.mark.parametrize(
    "start",
    [
        *(struct.pack("<QQ", *counts) for counts in ((10**9, 0), (0, 10**9), (10**5, 0), (0, 10**5))),
        *(struct.pack("<QQQsIIQ", 0, 1, 1, b"a", 9, kind, 3 * 10**7) for kind in (0, 8, 9)),
    ],
)
def test_huge_counts_before_endless_zeros_are_refused_unread(start):
    stream = io.BytesIO(b"GGUF\3\0\0\0" + start + bytes(100))
    with pytest.raises(InputError, match="damaged GGUF header"):
        parse_header(stream.read, "m.gguf")
