import errno
import fcntl
import hashlib
import os
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import portkit
from portkit.system import files
from portkit.wrappers import sink, tee
from tests.support import gguf_py


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(tee, "BUFFER", 2 * files.PAGE)
    monkeypatch.setattr(tee, "BUFFERS", 3)


def write(path, tensors, through=None, **options):
    """With upstream's writer: into plain files, or through sinks on this belt. Returns the files and the sinks."""
    writer = gguf_py().GGUFWriter(path, "test", **options)
    writer.add_array("words", ["w" * (i % 50) for i in range(400)])
    for number, tensor in enumerate(tensors):
        writer.add_tensor(f"t{number}", tensor)
    writer.open_output_file()
    paths = [Path(file.name) for file in writer.fout]
    sinks = writer.fout
    if through:
        sinks = writer.fout = [file.close() or sink.Sink(Path(file.name), through, True) for file in writer.fout]
        headers = writer.write_ti_data_to_file
        writer.write_ti_data_to_file = lambda: (headers(), sink.place_tensors(writer, sinks))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return paths, sinks


def random_tensors(sizes):
    return [np.random.default_rng(size).standard_normal(size).astype("f2" if size % 2 else "f4") for size in sizes]


@settings(max_examples=40)
@given(st.lists(st.integers(1, 20_000), min_size=1, max_size=6), st.integers(0, 2), st.randoms())
def test_the_files_are_those_of_plain_writing_and_every_bad_value_is_found(tmp_path, sizes, split, chance):
    tensors = random_tensors(sizes)
    spoilt = chance.sample(range(len(sizes)), chance.randint(0, len(sizes)))
    for number in spoilt:
        tensors[number][chance.randrange(sizes[number])] = chance.choice([np.nan, -np.nan, np.inf, -np.inf])
    plain = [path.read_bytes() for path in write(tmp_path / "a.gguf", tensors, split_max_tensors=split)[0]]
    paths, sinks = write(tmp_path / "b.gguf", tensors, tee.Tee(), split_max_tensors=split)
    scans = [each.scan() for each in sinks]
    assert [path.read_bytes() for path in paths] == plain
    assert [(scan.size, scan.sha256) for scan in scans] == [(len(x), hashlib.sha256(x).hexdigest()) for x in plain]
    assert {tensor.name for scan in scans for tensor in scan.not_finite} == {f"t{number}" for number in spoilt}


@pytest.mark.quick
def test_short_writes_and_a_file_system_without_direct_writing(tmp_path, monkeypatch):
    tensors, real, chance = random_tensors([50_000]), os.write, random.Random(0)
    plain = write(tmp_path / "a.gguf", tensors)[0][0].read_bytes()

    def grudging(descriptor, data):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & files.DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, data[: chance.randint(1, len(data))])

    monkeypatch.setattr(os, "write", grudging)
    assert write(tmp_path / "b.gguf", tensors, tee.Tee())[0][0].read_bytes() == plain


@pytest.mark.quick
@pytest.mark.parametrize("size", [10, 500_000])
def test_a_full_disk_reaches_the_writer(size, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "write", full)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path / "a.gguf", random_tensors([size]), tee.Tee())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "words"),
    [(lambda x: x[:-40], "ends inside t0"), (lambda x: x + b"\0", "longer"), (lambda x: x[:500], "cut short")],
)
def test_an_output_that_disagrees_with_its_header_fails(change, words, tmp_path):
    whole = write(tmp_path / "a.gguf", random_tensors([10_000]))[0][0].read_bytes()
    with pytest.raises(portkit.ConversionError, match=words):
        output = sink.Sink(tmp_path / "b.gguf", tee.Tee(), True)
        output.write(change(whole))
        output.close()
