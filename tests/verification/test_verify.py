import hashlib
import json
import shutil

import numpy as np
import pytest

import portkit
from portkit.conversion.port import builtin_ports
from tests.inputs import reported
from tests.support import (
    BEFORE_NVFP4_FIX,
    CORPUS,
    GPT2,
    PYTHIA,
    edit_json,
    failed,
    imports_of,
    published,
    read_gguf,
    setting,
    tensor,
)


def swap_heads(reader):
    rows = tensor(reader, "blk.1.attn_q.weight")
    rows[:16], rows[16:32] = rows[16:32].copy(), rows[:16].copy()


def text_in(key, index):
    return lambda reader: reader.fields[key].parts[reader.fields[key].data[index]][-1:].fill(ord("~"))


DAMAGE = {
    "swapped heads": (swap_heads, {"tensors", "logits", "range"}),
    "a NaN": (lambda reader: tensor(reader, "blk.0.ffn_up.weight")[3].fill(np.nan), {"loads"}),
    "a NaN in an unused row": (lambda reader: tensor(reader, "token_embd.weight")[0].fill(np.nan), {"loads"}),
    "weights that overflow when run": (lambda reader: tensor(reader, "output_norm.weight").fill(3e38), {"loads"}),
    "rope base": (setting("llama.rope.freq_base", 10000), {"settings", "metadata", "logits", "range"}),
    "epsilon": (setting("llama.attention.layer_norm_rms_epsilon", 1e-5), {"settings", "metadata"}),
    "context length": (setting("llama.context_length", 256), {"settings", "metadata"}),
    "EOS id": (setting("tokenizer.ggml.eos_token_id", 7), {"tokens", "metadata"}),
    "BOS": (setting("tokenizer.ggml.add_bos_token", True), {"tokens", "metadata"}),
    "a common merge": (text_in("tokenizer.ggml.merges", 1), {"tokens", "metadata", "chat"}),
    "a rare merge": (text_in("tokenizer.ggml.merges", -1), {"tokens", "metadata"}),
    "chat template": (text_in("tokenizer.chat_template", 0), {"tokens", "chat"}),
}


@pytest.fixture
def damage(good_gguf, spoil):
    return lambda edit: spoil(good_gguf, edit)


@pytest.mark.parametrize(("repo", "outtype"), [(PYTHIA, "q4_k_m"), pytest.param(GPT2, "bf16", marks=pytest.mark.sweep)])
def test_right_files_of_real_models_pass(repo, outtype, convert):
    report = convert(published(repo), outtype=outtype, verify=True).report
    assert report.passed and report.complete
    assert report["lossless"].figures["mean_kl"] < 1e-5


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_fails_the_right_check(name, damage, good):
    edit, checks = DAMAGE[name]
    assert failed(portkit.verify(damage(edit), source=good)) == checks


def test_the_first_text_that_differs_is_shown(damage, good, run):
    done = run("verify", damage(DAMAGE["a common merge"][0]), "--source", good)
    assert done.code == 1 and "First difference in '" in done.out and "FAILED: tokens" in done.out


@pytest.mark.parametrize("length", [0, 1000, -1000])
def test_a_truncated_file_fails_to_load(length, good_gguf, good, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(good_gguf.read_bytes()[:length])
    report = portkit.verify(tmp_path / "cut.gguf", source=good)
    assert failed(report) == {"loads"} and report["logits"].status == "not run"


def test_an_architecture_that_transformers_lacks_is_not_run(good_gguf, llama, run):
    edit_json(llama / "config.json", architectures=["OwnForCausalLM"], model_type="own")
    done = run("verify", good_gguf, "--source", llama)
    assert done.code == 1 and "NOT PROVEN" in done.out and "doesn't know OwnForCausalLM" in done.out


def test_a_limit_of_the_runtime_is_said(case, convert):
    check = convert(case("spm_json_only") / "model", verify=True).report["tokens"]
    assert check.status == "limited" and "llama.cpp itself can't match" in check.detail


def test_convert_publishes_nothing_that_fails(case, convert, tmp_path):
    with pytest.raises(portkit.ConversionError, match="logits: mean KL"):
        convert(case("llama_gelu") / "model", skip_checks=["settings"], verify=True)
    assert not list(tmp_path.glob("out/*"))


def test_a_split_model_that_does_not_fit_in_memory_is_proven(make_nemotron, convert, monkeypatch):
    monkeypatch.setenv("PORTKIT_MEMORY_GB", "0.0001")
    report = convert(make_nemotron("dense"), verify=True, upstream_args=["--split-max-tensors", "20"]).report
    assert report["logits"].status == report["tensors"].status == "passed" and len(report.sha256) > 1


def test_a_memory_limit_that_is_no_number_is_named(good_gguf, good, monkeypatch):
    monkeypatch.setenv("PORTKIT_MEMORY_GB", "8GB")
    with pytest.raises(portkit.InputError, match="PORTKIT_MEMORY_GB is '8GB'"):
        portkit.verify(good_gguf, source=good)


def test_corpus_and_threshold(good_gguf, good, tmp_path):
    (tmp_path / "text").write_text(CORPUS.read_text()[::-1], "utf-16")
    assert portkit.verify(good_gguf, source=good, corpus=tmp_path / "text").passed
    assert failed(portkit.verify(good_gguf, source=good, max_kl=1e-16)) == {"logits"}
    (tmp_path / "text").write_text("short")
    with pytest.raises(portkit.InputError, match="corpus is too short"):
        portkit.verify(good_gguf, source=good, corpus=tmp_path / "text")


def test_an_adapter_is_compared_with_peft(case, convert, convert_lora):
    base, adapter = (folder := case("lora_rslora")) / "base", folder / "adapter"
    gguf = convert(base).path
    right = portkit.verify(gguf, source=base, adapter=adapter, lora=convert_lora(adapter, base=base).path)
    assert right.passed and right["adapter"].figures["mean_kl_from_base"] > 0.1
    wrong = convert_lora(adapter, base=base, without=["lora_alpha"]).path
    assert failed(portkit.verify(gguf, source=base, adapter=adapter, lora=wrong)) == {"logits", "range"}
    reader = read_gguf(wrong, "r+")
    for each in reader.tensors:
        each.data.fill(0)
    reader.data.flush()
    assert "adapter" in failed(portkit.verify(gguf, source=base, adapter=adapter, lora=wrong))


@pytest.mark.parametrize(
    "options",
    [{"arch": "moe", "fp8": "self_attn"}, {"quant": "compressed-tensors", "fp8": "self_attn", "vision": True}],
)
@pytest.mark.parametrize("outtype", ["f32", "auto"])
def test_quantized_sources_verify_tightly(options, outtype, make_qwen, convert):
    report = convert(make_qwen(**options)[0], outtype=outtype, mmproj=False, verify=True).report
    assert report.complete and report["logits"].figures["mean_kl"] <= 3e-4


@pytest.mark.sweep
def test_one_unreordered_in_proj_a_is_caught(make_qwen, convert):
    model, _ = make_qwen(nvfp4=r"layers\.1\.linear_attn\.in_proj_a$")
    result = convert(model, upstream=BEFORE_NVFP4_FIX, without=["nvfp4_value_heads"])
    assert failed(portkit.verify(result.path, source=model)) == {"tensors", "logits"}


def test_a_gptq_source_is_decoded(case, convert):
    assert convert(case("gptq_int4") / "model", verify=True).report["logits"].figures["mean_kl"] <= 1e-4


def test_a_full_offload_passes_and_the_report_holds_what_a_reviewer_needs(good_gguf, good, rpc, run):
    done = run("verify", good_gguf, "--source", good, "--device", "RPC0", "--json", "--", *rpc)
    report = json.loads(done.out)
    assert done.code == 0 and report["passed"] and report["device"] == "RPC0" and "f5e6915" in report["runtime"]
    assert report["sha256"] == {good_gguf.name: hashlib.sha256(good_gguf.read_bytes()).hexdigest()}
    assert {check["name"]: check["status"] for check in report["checks"]}["device"] == "passed"


@pytest.mark.parametrize(
    ("device", "flags", "words"),
    [
        ("RPC0", ["-ot", "blk.1.ffn_up=CPU"], "MUL_MAT ffn_up-1"),
        ("RPC0", ["-ngl", "1"], "partly offloaded"),
        ("ET", [], "no device ET"),
    ],
)
def test_anything_less_than_a_full_offload_fails(device, flags, words, good_gguf, good, rpc):
    report = portkit.verify(good_gguf, source=good, device=device, runtime_args=[*rpc, *flags])
    assert failed(report) == {"device"} and words in report["device"].detail


@pytest.mark.sweep
def test_the_oracle_needs_no_torch_and_catches_damage(convert, rpc):
    gguf = convert("gpt2").path
    done, imported = imports_of("verify", gguf, "--port", "gpt2", "--device", "RPC0", "--", *rpc)
    assert done.returncode == 0 and "PASSED" in done.stdout, done.stdout + done.stderr
    assert "numpy" in imported and not imported & {"torch", "transformers", "tokenizers"}
    with gguf.open("r+b") as file:  # the last matrices' bytes
        file.seek(-200_000_000, 2)
        file.write(bytes(2_000_000))
    assert failed(portkit.verify(gguf, port="gpt2")) == {"logits"}


def test_a_published_perplexity_is_checked_on_its_own_corpus(good_gguf, good, tmp_path):
    port = shutil.copytree(builtin_ports()["nemotron_h_4b_base"], tmp_path / "port")
    assert portkit.verify(good_gguf, port=port, source=good, corpus=CORPUS)["perplexity"].status == "not run"
    perplexity = portkit.verify(good_gguf, source=good)["logits"].figures["reference_perplexity"]
    digest = hashlib.sha256(CORPUS.read_bytes()).hexdigest()
    for factor, status in ((1.01, "passed"), (1.03, "failed")):
        stated = f"perplexity = {perplexity * factor}\ntolerance = 0.02\ncorpus_sha256 = '{digest}'"
        (port / "port.toml").write_text(f"format = 1\nfamily = 'llama'\n[published]\n{stated}\n")
        assert portkit.verify(good_gguf, port=port, corpus=CORPUS)["perplexity"].status == status


def test_one_wrong_entry_among_more_added_tokens_than_are_probed(convert, tmp_path):
    folder = reported.save(
        tmp_path / "model", reported.tiny(vocab_size=(first := reported.tiny().config.vocab_size) + 3000)
    )
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added += [added[0] | {"id": first + i, "content": f"<|audio_{i}|>"} for i in range(3000)]
    edit_json(folder / "tokenizer.json", added_tokens=added)
    reader = read_gguf(path := convert(folder, verify=True).path, "r+")
    kinds = reader.fields["tokenizer.ggml.token_type"]
    kinds.parts[kinds.data[first + 2000]].fill(1)
    assert "tokens" in failed(portkit.verify(path, source=folder))
