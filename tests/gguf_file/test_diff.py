import json
import shutil

import numpy as np
import pytest

import portkit
from tests.inputs import reported
from tests.support import gguf_py, read_gguf, setting, tensor


def test_a_file_equals_itself_however_it_is_split(good, good_gguf, convert, run):
    done = run("diff", good_gguf, convert(good, upstream_args=["--split-max-tensors", "8"]).path)
    assert (done.code, done.out) == (0, "Nothing differs.\n")


def test_the_same_values_in_another_type(good, good_gguf, convert):
    found = portkit.diff(good_gguf, convert(good, outtype="bf16").path)
    assert [each.name for each in found.metadata] == ["general.file_type"] and not found.same
    assert {(each.kind, each.error) for each in found.tensors} == {("retyped", 0)}


def test_the_worst_comes_first_with_gguf_pys_figures(good, good_gguf, convert, run):
    reader = read_gguf(small := convert(good, outtype="q4_0").path, "r+")
    tensor(reader, "blk.1.attn_v.weight")[5] = tensor(reader, "blk.1.attn_v.weight")[6]
    setting("llama.context_length", 99)(reader)
    reader.data.flush()
    done = run("diff", good_gguf, small, "--json")
    found, exact = json.loads(done.out), {each.name: each.data for each in read_gguf(good_gguf).tensors}
    errors = {
        each.name: np.linalg.norm(gguf_py().dequantize(each.data, each.tensor_type) - exact[each.name])
        / np.linalg.norm(exact[each.name])
        for each in reader.tensors
        if each.tensor_type.name != "F32"
    }
    assert done.code == 1 and [each["name"] for each in found["tensors"]] == sorted(
        errors, key=errors.get, reverse=True
    )
    assert {each["name"]: each["error"] for each in found["tensors"]} == pytest.approx(errors, rel=1e-4)
    assert (found["tensors"][0]["name"], found["tensors"][0]["row"]) == ("blk.1.attn_v.weight", 5)
    assert "512 against 99" in run("diff", good_gguf, small).out


def test_a_nan_and_another_layout_are_listed(good, good_gguf, convert, tmp_path):
    reader = read_gguf(bad := shutil.copy(good_gguf, tmp_path / "nan.gguf"), "r+")
    tensor(reader, "output.weight")[9, 0] = np.nan
    reader.data.flush()
    assert [(each.name, each.error, each.row) for each in portkit.diff(good_gguf, bad).tensors] == [
        ("output.weight", np.inf, 9)
    ]
    assert portkit.diff(bad, bad).same
    kinds = {
        each.name: each.kind
        for each in portkit.diff(good_gguf, convert(good, upstream_args=["--fuse-qkv"]).path).tensors
    }
    assert (kinds["blk.0.attn_q.weight"], kinds["blk.0.attn_qkv.weight"]) == ("only in the first", "only in the second")


@pytest.mark.parametrize(("name", "words"), [("gone.gguf", "no file"), ("config.json", "not a GGUF")])
def test_bad_input_exits_2(name, words, good, good_gguf, run):
    done = run("diff", good_gguf, good / name)
    assert done.code == 2 and words in done.err


def test_types_count_where_values_seem_equal(tmp_path):
    def write(name, add, number):
        writer = gguf_py().GGUFWriter(tmp_path / name, "test")
        getattr(writer, add)("count", 2)
        writer.add_tensor("ids", np.array([number], np.int32))
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
        return tmp_path / name

    found = portkit.diff(write("a", "add_uint32", 2**24), write("b", "add_int64", 2**24 + 1))
    assert [(each.name, each.kind) for each in (*found.metadata, *found.tensors)] == [
        ("count", "changed"),
        ("ids", "changed"),
    ]


def test_a_summary_and_the_worst_twenty_come_unless_all_are_asked_for(convert, run, tmp_path):
    folder = reported.save(tmp_path / "deep", reported.tiny(num_hidden_layers=4))
    files = [convert(folder, outtype=kind).path for kind in ("f32", "q8_0")]
    matrices = sum(len(each.shape) == 2 for each in read_gguf(files[0]).tensors)
    short, whole = (run("diff", *files, *flags).out for flags in ([], ["--all"]))
    assert short.startswith(
        f"Metadata keys that differ: 1. Tensors that differ: {matrices}: {matrices} with other values."
    )
    assert (short.count("\ntensor "), whole.count("\ntensor ")) == (20, matrices)
