"""A quantized file is compared with the lossless conversion, and that against transformers."""

import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import portkit
from portkit.conversion.outtypes import NEED_IMATRIX, quantizer_types
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.inputs import reported
from tests.support import (
    SMOL,
    edit_json,
    failed,
    gguf_py,
    published,
    quantize,
    read_gguf,
    setting,
    tensor,
    write_imatrix,
)

V, RARE = "blk.1.attn_v.weight", 1000


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Rows of 256, which K-quants need."""
    torch.manual_seed(0)
    model = reported.tiny(hidden_size=256, intermediate_size=256, head_dim=64, initializer_range=0.05)
    return reported.save(tmp_path_factory.mktemp("wide"), model.bfloat16())


@pytest.fixture(scope="module")
def made(source, tmp_path_factory):
    """By llama-quantize alone, from an f16 file, as others make them."""
    folder = tmp_path_factory.mktemp("made")
    half = portkit.convert(source, outtype="f16", verify=False, outfile=folder / "half.gguf").path

    def make(outtype, guided=False):
        flags = ["--imatrix", write_imatrix(folder / "imatrix.gguf", half)] if guided else []
        path = folder / f"{outtype}-{guided}.gguf"
        return path if path.exists() else quantize(half, path, outtype, *flags)

    return make


def swap(name, first, second):
    def edit(reader):
        rows = tensor(reader, name)
        rows[first], rows[second] = rows[second].copy(), rows[first].copy()

    return edit


def replace_rare(reader):
    rows = tensor(reader, "token_embd.weight")
    rows[RARE] = rows[RARE + 1]


def nan_scale(reader):
    found = next(each for each in reader.tensors if each.name == "token_embd.weight")
    scale = {"F32": slice(0, 4), "Q4_K": slice(0, 2), "Q2_K": slice(80, 82)}[found.tensor_type.name]
    found.data[RARE].view(np.uint8)[scale] = 0xFF


FAULTS = {
    "two heads": (swap(V, slice(0, 64), slice(64, 128)), "tensors", V),
    "two rows": (swap(V, 3, 77), "tensors", f"{V} .*rows 3, 77 of 128"),
    "a rare embedding": (replace_rare, "tensors", f"token_embd.weight .*row {RARE} of"),
    "a NaN scale": (nan_scale, "loads", "token_embd.weight"),
}


@pytest.mark.parametrize("outtype", ["q4_k_m", "q2_k", "f32"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_and_names_its_tensor(name, outtype, made, source, spoil, run):
    edit, check, words = FAULTS[name]
    done = run("verify", spoil(made(outtype), edit), "--source", source)
    assert done.code == 1 and re.search(f"^{check}: .*{words}", done.out, re.MULTILINE), done.out


@pytest.mark.parametrize(("outtype", "guided"), [("q4_k_m", False), ("q2_k", True), ("tq2_0", False), ("bf16", False)])
def test_a_right_file_is_proven_and_its_kl_is_its_quality(outtype, guided, made, source):
    report = portkit.verify(made(outtype, guided), source=source, strict=True)
    assert report.passed and "quality" in report["logits"].threshold
    assert report["lossless"].figures["mean_kl"] < 1e-8 < report["logits"].figures["mean_kl"]


def test_a_threshold_of_the_users_still_holds(made, source):
    assert failed(portkit.verify(made("q4_k_m"), source=source, max_kl=1e-5)) == {"logits"}


def test_nothing_the_size_of_the_model_is_stored_however_little_memory_there_is(made, source, tmp_path, monkeypatch):
    gguf, largest = made("q4_k_m"), [0]

    class Watcher(portkit.Reporter):
        def step(self, text):
            files = [path for path in tmp_path.rglob("*") if path.is_file() and not path.is_symlink()]
            largest.extend(path.stat().st_size for path in files)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PORTKIT_MEMORY_GB", "0.0001")
    assert portkit.verify(gguf, source=source, reporter=Watcher(), strict=True).passed
    assert max(largest) < (source / "model.safetensors").stat().st_size / 2


def test_metadata_that_differs_is_named_with_the_first_layer_that_parts(made, source, spoil):
    report = portkit.verify(spoil(made("q4_k_m"), setting("llama.rope.freq_base", 500)), source=source)
    assert failed(report) == {"settings", "metadata", "lossless", "range"}
    assert "llama.rope.freq_base is 500 against 10000" in report["metadata"].detail
    assert re.search(
        r"first diverge at layer 0: .* before it and .* after it. The rope base is 500", report["lossless"].detail
    )


def test_a_model_that_llama_cpp_computes_otherwise_fails_at_4_bits_too(case, convert):
    with pytest.raises(portkit.ConversionError, match=r"lossless: .*layer 0"):
        convert(case("llama_gelu") / "model", outtype="q4_0", skip_checks=["settings"], verify=True)


def test_another_layout_is_not_compared_and_does_not_fail(source, convert):
    report = portkit.verify(convert(source, outtype="q8_0", upstream_args=["--fuse-qkv"]).path, source=source)
    assert not failed(report) and not report.passed and "not compared" in report["tensors"].detail
    assert report["tensors"].figures["not_compared"] == ["blk.0.attn_qkv.weight", "blk.1.attn_qkv.weight"]


def rewritten(gguf, path, tensors=dict, **numbers):
    reader, writer = read_gguf(gguf), gguf_py().GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in numbers:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[1] if field.types[1:] else None)
    for key, number in numbers.items():
        writer.add_uint32(key, number)
    for name, data in tensors({each.name: each.data for each in reader.tensors}).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return Path(path)


def test_a_lost_head_does_not_pass_for_another_layout(source, convert, tmp_path):
    lost = rewritten(
        convert(source, outtype="f16").path,
        tmp_path / "lost.gguf",
        lambda tensors: {name: data for name, data in tensors.items() if name != "output.weight"},
    )
    report = portkit.verify(lost, source=source)
    assert "lossless" in failed(report) and report["tensors"].status == "not run"


@pytest.mark.parametrize(("eos", "eot", "faults"), [(0, 2, set()), (2, 300, {"metadata"})])
def test_stop_tokens_may_change_places_and_no_word_may_join_them(eos, eot, faults, llama, convert, tmp_path):
    edit_json(llama / "generation_config.json", eos_token_id=[2, 0])
    slots = {"tokenizer.ggml.eos_token_id": eos, "tokenizer.ggml.eot_token_id": eot}
    assert failed(portkit.verify(rewritten(convert(llama).path, tmp_path / "s.gguf", **slots), source=llama)) == faults


def test_a_tied_head_that_is_stored_twice_is_compared(convert, tmp_path):
    folder = reported.save(tmp_path / "tied", reported.tiny(tie_word_embeddings=True))
    gguf = convert(folder).path
    for step, faults in ((1, []), (-1, ["output.weight"])):
        twice = rewritten(
            gguf, tmp_path / "t.gguf", lambda t, s=step: t | {"output.weight": t["token_embd.weight"][::s].copy()}
        )
        assert list(portkit.verify(twice, source=folder)["tensors"].figures["differ"]) == faults


def test_a_merged_file_is_held_against_the_merge(case, convert):
    base, adapter = (folder := case("lora_ok")) / "base", folder / "adapter"
    merged = convert(base, merge_lora=adapter, outtype="q8_0", strict=True).path
    assert portkit.verify(merged, source=base, adapter=adapter, strict=True).passed
    assert "tensors" in failed(portkit.verify(merged, source=base))


def test_a_file_without_the_sources_draft_layer_is_right(make_qwen, convert):
    folder, _ = make_qwen(quant="none")
    report = portkit.verify(convert(folder, upstream_args=["--no-mtp"]).path, source=folder, strict=True)
    assert report.passed and report["tensors"].figures["not_in_the_file"]


@pytest.mark.sweep
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize(
    "outtype", [*quantizer_types(ensure_tree(pin())), "q8_0", "tq1_0", "tq2_0", "f32", "f16", "bf16"]
)
def test_no_type_of_llama_quantize_raises_a_false_alarm(outtype, guided, made, source):
    if outtype in NEED_IMATRIX and not guided:
        pytest.skip("llama-quantize refuses it")
    report = portkit.verify(made(outtype, guided), source=source, strict=True)
    assert report.passed, report.summary("failed", "not run")


@pytest.mark.sweep
@pytest.mark.parametrize("outtype", ["q4_k_m", "q2_k", "f32"])
def test_faults_in_a_real_model(outtype, convert, spoil):
    right = convert(published(SMOL), outtype=outtype, strict=True).path

    def edit(reader):
        swap("blk.19.attn_v.weight", slice(0, 64), slice(64, 128))(reader)
        swap("blk.7.ffn_down.weight", 100, 101)(reader)
        tensor(reader, "token_embd.weight")[49000] = tensor(reader, "token_embd.weight")[49001]

    differ = portkit.verify(spoil(right, edit), source=published(SMOL))["tensors"].figures["differ"]
    assert differ.keys() == {"blk.19.attn_v.weight", "blk.7.ffn_down.weight", "token_embd.weight"}
