"""Inspecting, verifying and repairing GGUFs that someone else made."""

import json
import shutil
import struct

import pytest

import portkit
from tests.conversion.test_chat_format import END, TEMPLATE, save_with_token
from tests.inputs import reported
from tests.support import (
    edit_json,
    failed,
    metadata,
    quantize,
    raw_upstream,
    read_gguf,
    runtime_stops,
    runtime_tokens,
    setting,
    slow,
    source_tokens,
    tensor,
    tensor_bytes,
    with_texts,
)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A source whose turns end with a token that is no stop token, that token's id, and a file that talks on."""
    folder = reported.save(tmp_path_factory.mktemp("talker") / "source", reported.tiny(vocab_size=1056))
    number = save_with_token(folder, TEMPLATE.replace("END", END))
    options = dict(outtype="f32", verify=False, skip_checks=["miniature"], without=["tokenizer_stops"])
    path = portkit.convert(folder, outfile=folder.with_name("out") / "Talker-F32.gguf", **options).path
    return folder, number, shutil.copy(path, folder.with_name(path.name))


@pytest.fixture
def repository(hub, good, good_gguf, tmp_path):
    files = {f"Tiny-{kind}.gguf": quantize(good_gguf, tmp_path / kind, kind).read_bytes() for kind in ("Q4_0", "Q8_0")}
    hub.add_folder("org/Tiny", good)
    hub.commit(
        "them/Tiny-GGUF",
        files | {"Tiny-F32.gguf": good_gguf.read_bytes(), "README.md": b"---\nbase_model: org/Tiny\n---\n"},
    )
    return "them/Tiny-GGUF"


def test_a_file_is_described_as_gguf_py_reads_it(good_gguf, run, tmp_path):
    path = quantize(good_gguf, tmp_path / "a.gguf", "q4_0")
    (file,) = json.loads(run("inspect", path, "--json").out)["files"]
    tensors = read_gguf(path).tensors
    assert file["parameters"] == (count := sum(int(each.n_elements) for each in tensors)) and not file["problems"]
    assert file["bits_per_weight"] == pytest.approx(8 * sum(int(each.n_bytes) for each in tensors) / count, abs=0.01)
    assert {metadata(path)["tokenizer.ggml.tokens"][i] for i in runtime_stops(path)} == set(file["stop_tokens"])


def test_a_repository_is_listed_from_its_headers_with_the_file_to_take(repository, hub, run):
    files = {each.file: each for each in portkit.inspect(repository, context=512).files}
    assert list(files) == ["Tiny-F32.gguf", "Tiny-Q8_0.gguf", "Tiny-Q4_0.gguf"]
    assert hub.served["Tiny-F32.gguf"] < files["Tiny-F32.gguf"].size / 5
    memory = files["Tiny-Q8_0.gguf"].memory.total
    assert run("inspect", repository, "--context", 512, "--memory", memory).out.endswith("take Tiny-Q8_0.gguf.\n")
    assert portkit.inspect(repository, context=512, memory=memory - 1).choice == "Tiny-Q4_0.gguf"
    assert "org/Tiny, from its repository's card" in run("inspect", f"{repository}:q4_0").out
    assert "Tiny-Q8_0.gguf" in run("inspect", f"{repository}:Q5_K").err


def test_a_checkpoint_gets_the_figures_of_the_files_that_it_would_give(good, good_gguf, tmp_path):
    (file,) = portkit.inspect(quantize(good_gguf, tmp_path / "a.gguf", "q8_0"), context=1024).files
    inspection = portkit.inspect(good, context=1024, memory=file.memory.total, skip_checks=["miniature"])
    assert inspection.memory["q8_0"] == file.memory and inspection.choice in ("q8_0", "q6_k")


def test_faults_are_found_with_no_source(talker, good_gguf, spoil, run):
    done = run("inspect", talker[2])
    assert done.code == 2 and f"Its turns never end: the chat template closes them with {END}" in done.out
    assert "doesn't load" in run("inspect", spoil(good_gguf, setting("llama.block_count", 3))).out
    broken = spoil(talker[2], lambda reader: reader.fields["tokenizer.chat_template"].parts[-1][3:6].fill(ord("x")))
    assert "chat template doesn't render" in run("inspect", broken).out


def test_an_eos_that_is_plain_text_is_named(good_gguf, spoil):
    pieces = metadata(good_gguf)["tokenizer.ggml.tokens"]
    bad = spoil(good_gguf, setting("tokenizer.ggml.eos_token_id", pieces.index("t")))
    assert pieces.index("t") in runtime_stops(bad)
    assert "EOS is the ordinary token 't'" in portkit.inspect(bad).files[0].warnings[0]
    assert "EOS" not in str(portkit.inspect(good_gguf).files[0].warnings)


def test_a_smaller_context_is_advised_only_if_the_weights_fit(good_gguf, run, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(good_gguf.read_bytes()[:100])
    weights = portkit.inspect(shutil.copy(good_gguf, tmp_path)).files[0].memory.weights
    assert "smaller --context" in run("inspect", tmp_path, "--memory", weights + 1).out
    done = run("inspect", tmp_path, "--memory", 8)
    assert done.code == 1 and "None runs in 8 bytes. The smallest weights alone" in done.out
    assert done.out.splitlines()[2].split() == ["cut.gguf", "has", "problems"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**40), "past the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 1), "damaged"),
        (b"GGUF\3\0", "cut short"),
        (b"<html>", "not a GGUF"),
    ],
)
def test_a_damaged_header_is_refused_here_and_on_the_hub(content, words, hub, run, tmp_path):
    (tmp_path / "a.gguf").write_bytes(content)
    hub.commit("them/bad", {"a-F16.gguf": content})
    for target in (tmp_path / "a.gguf", "them/bad:F16"):
        assert (done := run("inspect", target)).code == 2 and words in done.err


def test_a_header_is_verified_against_the_source_that_the_card_names(repository, hub, run):
    done = run("verify", f"{repository}:F32", "--header-only")
    assert done.code == 0 and "org/Tiny" in done.err and done.out.endswith("tensors and outputs weren't compared.\n")
    assert max(hub.served.values()) < 2**17


def test_a_failure_against_a_guessed_source_says_so(good, good_gguf, spoil, hub, run, tmp_path):
    hub.add_folder("org/Base", good)
    tuned = spoil(good_gguf, setting("llama.rope.freq_base", 50))
    path = with_texts(tuned, tmp_path / "a.gguf", {"general.base_model.0.repo_url": "https://huggingface.co/org/Base"})
    guessed = run("verify", path, "--header-only")
    assert guessed.code == 1 and guessed.out.endswith("Name the source with --source.\n")
    assert "`portkit repair`" in portkit.verify(path, source=good, header_only=True).advice


@pytest.mark.sweep
def test_a_file_on_the_hub_is_proven(repository):
    assert portkit.verify(f"{repository}/Tiny-Q8_0.gguf")["tensors"].status == "passed"


def test_a_stop_token_is_found_and_mended_without_any_weights(talker, run, tmp_path):
    folder, number, path = talker
    source = shutil.copytree(folder, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    assert failed(portkit.verify(path, source=source, header_only=True)) == {"tokens"}
    split = portkit.convert(path, outfile=tmp_path / "in.gguf", upstream_args=["--split-max-tensors", "12"]).files
    done = run(
        "repair", split[0], "--source", source, "-o", tmp_path / "new.gguf", "--header-only", "--stop-token", "a"
    )
    first, second = sorted(tmp_path.glob("new-*"))
    assert done.code == 0 and f"_token_id: added: {number}" in done.out, done.err
    assert {number, *source_tokens(folder, "a")} < runtime_stops(first)
    assert tensor_bytes(first) | tensor_bytes(second) == tensor_bytes(path)
    assert "one of the inputs" in run("repair", split[0], "--source", source, "-o", split[1]).err


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["eos_list", "spm_added_tokens"])
def test_what_llama_cpp_converts_wrongly_is_repaired(name, case, tmp_path):
    source, raw = case(name) / "model", tmp_path / "raw.gguf"
    assert raw_upstream(source, raw, "f32").returncode == 0
    assert not portkit.verify(raw, source=source, header_only=True).passed
    result = portkit.repair(raw, source=source, outfile=tmp_path / "new.gguf")
    assert result.changes and result.report["logits"].status == "passed"
    assert tensor_bytes(new := result.files[0]) == tensor_bytes(raw)
    if name == "eos_list":
        assert set(json.loads((source / "generation_config.json").read_text())["eos_token_id"]) <= runtime_stops(new)
    else:
        added = json.loads((source / "tokenizer.json").read_text())["added_tokens"]
        text = "The ferry left" + added[-1]["content"]
        assert runtime_tokens(new, text) == source_tokens(source, text, special=True) != runtime_tokens(raw, text)


def test_a_wrong_setting_is_repaired(good, good_gguf, spoil, tmp_path):
    bad = spoil(good_gguf, setting("llama.rope.freq_base", 50))
    result = portkit.repair(bad, source=good, outfile=tmp_path / "new.gguf")
    assert result.changes == {"llama.rope.freq_base": "100000 in place of 50"}
    assert result.files[0].read_bytes() == good_gguf.read_bytes()


def test_a_fault_in_the_weights_is_named_and_not_repaired(good, good_gguf, spoil, tmp_path):
    bad = spoil(good_gguf, lambda reader: tensor(reader, "blk.1.attn_v.weight")[5].fill(1))
    with pytest.raises(portkit.ConversionError, match=r"fault is in the weights: blk\.1\.attn_v\.weight"):
        portkit.repair(bad, source=good, outfile=tmp_path / "new.gguf")
    assert not (tmp_path / "new.gguf").exists()


@pytest.mark.parametrize("has_weights", [True, slow(False)])
def test_a_missing_rope_scaling_is_not_passed(has_weights, llama, convert, tmp_path):
    path = convert(llama).path
    scaling = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
    edit_json(llama / "config.json", rope_scaling=scaling | {"rope_type": "llama3"})
    scaled = convert(llama).path
    if not has_weights:
        (llama / "model.safetensors").unlink()
    assert portkit.verify(scaled, source=llama, header_only=True).passed
    with pytest.raises(portkit.ConversionError, match=r"rope_freqs\.weight \(missing\)"):
        portkit.repair(path, source=llama, outfile=tmp_path / "new.gguf", header_only=True)


def test_a_repair_replaces_only_the_file_that_was_named(good, good_gguf, convert, tmp_path):
    (tmp_path / "keep.gguf").write_text("mine")
    with pytest.raises(portkit.InputError, match="would be replaced"):
        portkit.repair(good_gguf, source=good, outfile=tmp_path / "keep-00001-of-00002.gguf", header_only=True)
    earlier = convert(good, outtype="f16")
    portkit.repair(good_gguf, source=good, outfile=earlier.path, header_only=True)
    assert (tmp_path / "keep.gguf").read_text() == "mine" and not earlier.manifest_path.exists()


def test_a_stop_token_that_is_stored_as_text_fails(good, good_gguf, tmp_path):
    path = with_texts(good_gguf, tmp_path / "a.gguf", {"tokenizer.ggml.eos_token_id": "2"})
    assert {"loads", "metadata"} <= failed(portkit.verify(path, source=good, header_only=True))


def test_only_models_are_listed(good_gguf, tmp_path):
    models = {"A-imatrix-F16.gguf", "A-Q4_K_M-imatrix.gguf", "A-MTP-Q8_0.gguf"}
    for name in (*models, "imatrix.gguf", "A-f16-imatrix.gguf", "mtp-A-Q8_0.gguf", "mmproj-A-F16.gguf"):
        shutil.copy(good_gguf, tmp_path / name)
    assert {each.file for each in portkit.inspect(tmp_path).files} == models
