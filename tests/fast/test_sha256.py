import hashlib
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from portkit.fast import sha256
from portkit.fast.compiler import compiled

needs_avx512 = pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
chunk_sizes = st.lists(st.integers(0, 130) | st.integers(0, 3000), max_size=8)


def chunks_of(data, sizes):
    """Through one buffer, as files are read."""
    buffer, start = memoryview(bytearray(max(sizes, default=0))), 0
    for size in sizes:
        buffer[:size] = data[start : (start := start + size)]
        yield buffer[:size]


@needs_avx512
@settings(max_examples=500)
@given(st.lists(chunk_sizes, min_size=1, max_size=2))
def test_messages_side_by_side_get_hashlibs_digests(cuts):
    messages = [random.Random(lane).randbytes(sum(sizes)) for lane, sizes in enumerate(cuts)]
    found = sha256.side_by_side(list(map(chunks_of, messages, cuts)), compiled("sha256"))
    assert found == [hashlib.sha256(message).hexdigest() for message in messages]


@needs_avx512
def test_every_length_around_the_padding():
    for length in range(200):
        data = bytes(range(length))
        assert sha256.side_by_side([chunks_of(data, [length])], compiled("sha256")) == [
            hashlib.sha256(data).hexdigest()
        ]


@pytest.mark.parametrize("without_kernel", ["", "1"])
def test_a_length_past_32_bits_of_bits(without_kernel, monkeypatch):
    monkeypatch.setenv("PORTKIT_NO_KERNEL", without_kernel)
    chunks, expected = [memoryview(bytearray(random.Random(0).randbytes(2**20 + 1)))] * 512, hashlib.sha256()
    for chunk in chunks:
        expected.update(chunk)
    assert sha256.hexdigests([chunks], 2**29) == [expected.hexdigest()]


@needs_avx512
def test_a_kernel_that_computes_otherwise_is_not_used(monkeypatch):
    monkeypatch.setattr(sha256, "INITIAL", (0,) * 8)
    monkeypatch.setattr(sha256, "_agrees", sha256._agrees.__wrapped__)
    assert sha256.hexdigests([chunks_of(b"abc", [3])], sha256.LARGE) == [hashlib.sha256(b"abc").hexdigest()]
