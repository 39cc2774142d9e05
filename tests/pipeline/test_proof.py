"""Every check ends as passed, failed, limited or not run, and says why."""

import json

import pytest
import torch
from safetensors.torch import load_file

import portkit
from tests.support import edit_json

STATIC = {"adapter", "head", "leftovers", "metadata", "quantization", "settings", "shapes", "tokenizer", "values"}


def results(conversion, result):
    checks = json.loads(conversion.manifest_path.read_text())["checks"]
    return {name: each["reason"] for name, each in checks.items() if each["result"] == result}


@pytest.fixture
def unknown(llama):
    """llama.cpp converts it, and transformers has never heard of it."""
    edit_json(llama / "config.json", architectures=["VLlama3ForCausalLM"], model_type="own")
    return llama


@pytest.fixture
def crashing(llama):
    """transformers knows it, and fails on it."""
    edit_json(llama / "config.json", pad_token_id=-5000)
    return llama


def test_the_manifest_and_the_closing_lines_name_what_did_not_run(good, convert, run, tmp_path):
    result = convert(good)
    assert results(result, "passed").keys() == STATIC | {"loads"} and all(results(result, "passed").values())
    assert {"tokens", "logits"} <= results(result, "not run").keys()
    *_, last, _, _, command = run("convert", good, "--outfile", tmp_path, "--no-verify").out.splitlines()
    assert command.startswith("UNPROVEN") and "To try it: portkit run" in command
    assert last.startswith("not run") and "logits" in last and "--no-verify" in last


def test_strict_passes_when_everything_ran(good, convert):
    result = convert(good, strict=True)
    assert results(result, "passed").keys() >= STATIC | {
        "loads",
        "tokens",
        "tensors",
        "logits",
        "range",
        "chat",
    } and not results(result, "not run")


def test_an_unknown_architecture_is_not_proven(unknown, convert, run):
    result = convert(unknown)
    reasons = results(result, "not run")
    assert all("doesn't know VLlama3ForCausalLM" in reasons[name] for name in ("shapes", "head", "metadata"))
    done = run("verify", result.path, "--source", unknown)
    assert done.code == 1 and "NOT PROVEN" in done.out


def test_a_reference_that_should_run_and_does_not_is_a_failure(crashing, convert, good_gguf, tmp_path):
    with pytest.raises(portkit.ConversionError, match="logits: transformers can't load the source"):
        convert(crashing, verify=True, skip_checks=["shapes"])
    assert not list(tmp_path.glob("out/*"))
    assert portkit.verify(good_gguf, source=crashing)["logits"].status == "failed"


def test_an_overridden_refusal_is_recorded_as_failed(case, convert):
    failed = results(convert(case("llama_gelu") / "model", skip_checks=["settings", "head"]), "failed")
    assert list(failed) == ["settings"] and "hidden_act" in failed["settings"]


def test_a_projector_says_which_checks_it_left_out(make_qwen, convert):
    folder, _ = make_qwen(quant="none", vision=True)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    reasons = results(convert(folder, upstream_args=["--mmp"]), "not run")
    assert all("--mmproj" in reasons[name] for name in ("settings", "head", "metadata"))


def test_an_adapter_has_checks_of_its_own(case, convert_lora):
    result = convert_lora((folder := case("lora_ok")) / "adapter", base=folder / "base")
    assert results(result, "passed").keys() == {"shapes", "targets", "values"}
    assert "--no-verify" in results(result, "not run")["logits"]


def test_bin_weights_on_the_hub_are_shown_as_unchecked(hub, llama, run):
    torch.save(load_file(llama / "model.safetensors"), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    hub.add_folder("org/old", llama)
    checks = json.loads(run("inspect", "org/old", "--json").out)["checks"]
    assert all(checks[name]["result"] == "not run" and ".bin" in checks[name]["reason"] for name in ("shapes", "head"))


def test_an_abbreviation_means_what_it_means_to_upstream(good, run):
    done = run("convert", good, "--", "--mmp")
    assert done.code == 2 and "--mmproj" in done.err and "lm_head" not in done.err


def test_abbreviations_choose_the_name_and_the_dry_run(good, tmp_path):
    assert portkit.convert(good, outfile=tmp_path, upstream_args=["--voc"]).path.name.endswith("-vocab.gguf")
    assert not portkit.convert(good, outfile=tmp_path, upstream_args=["--dry"]).files


def test_broken_weights_beside_an_adapters_base_are_mentioned(case, convert_lora):
    folder = case("lora_ok")
    whole = convert_lora(folder / "adapter", base=folder / "base")
    (weights := folder / "base/model.safetensors").write_bytes(weights.read_bytes()[:-9])
    result = convert_lora(folder / "adapter", base=folder / "base")
    assert result.sha256 == whole.sha256 and "cut short" in result.warnings[0] and not whole.warnings
    weights.unlink()
    assert not convert_lora(folder / "adapter", base=folder / "base").warnings
