import hashlib
import json

import pytest
from huggingface_hub import constants

import portkit
from tests.inputs import damaged, reported
from tests.support import edit_json, metadata


@pytest.mark.quick
def test_a_branch_is_pinned_and_only_the_needed_files_are_downloaded(hub, good, convert):
    rubbish = dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "optimizer.pt", "modeling.py", "a.gguf"], b"x")
    first = hub.add_folder("org/Tiny-Chat", good, **rubbish)
    hub.refs["org/Tiny-Chat", "v1"] = first
    hub.commit("org/Tiny-Chat", {"model.safetensors": b"replaced"})
    result = convert("org/Tiny-Chat", revision="v1")
    assert result.manifest.source.revision == first and not rubbish.keys() & hub.served.keys()
    assert result.manifest.source.files == {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in good.iterdir()}
    assert metadata(result.path)["general.name"] == "Tiny Chat"


def test_a_later_conversion_works_offline(hub, good, convert, monkeypatch):
    hub.add_folder("org/tiny", good)
    online = convert("org/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.refs.clear()
    assert convert("org/tiny").sha256 == online.sha256


@pytest.mark.quick
def test_a_gated_or_missing_repo_says_what_to_do(hub, good, convert):
    hub.add_folder("org/gated", good)
    hub.gated.add("org/gated")
    for target, revision, words in [
        ("org/gated", None, "accept its terms"),
        ("org/gone", None, "Check the name"),
        ("org/gated", "v9", "no revision v9"),
    ]:
        with pytest.raises(portkit.InputError, match=words):
            convert(target, revision=revision)


def test_the_4b_port_downloads_its_pinned_revision(hub, make_nemotron, convert):
    repo, pinned = "nvidia/Nemotron-H-4B-Base-8K", "faba3b731ad7ea5781b9518ae75fb610a94affcf"
    hub.commits[repo, pinned] = hub.commits[repo, hub.add_folder(repo, folder := make_nemotron("dense"))]
    result = convert("nemotron_h_4b_base")
    assert result.manifest.source.revision == pinned
    assert result.sha256 == convert("nemotron_h_4b_base", source=folder).sha256


def test_an_adapters_base_weights_are_not_downloaded(hub, case, convert_lora):
    folder = case("lora_ok")
    edit_json(folder / "adapter/adapter_config.json", base_model_name_or_path="org/base")
    hub.add_folder("org/base", folder / "base")
    hub.add_folder("org/adapter", folder / "adapter")
    result = convert_lora("org/adapter", model_name='A "name"')
    assert (result.manifest.source.repo, result.manifest.adapter.repo) == ("org/base", "org/adapter")
    assert "model.safetensors" not in hub.served and metadata(result.path)["general.name"] == 'A "name"'


def test_inspect_reads_only_headers_and_predicts_the_conversion(hub, make_qwen, convert):
    folder, _ = make_qwen(quant="compressed-tensors", kv_scales=True)
    hub.add_folder("org/big", folder)
    found = portkit.inspect("org/big")
    assert hub.served["model.safetensors"] <= 2**16 and found.headers_only
    assert found.convertible and found.quantization == "compressed-tensors NVFP4"
    result = convert("org/big", outtype="q8_0")
    assert tuple(found.patches) == result.patches
    assert found.output_bytes["q8_0"] == pytest.approx(result.size, rel=0.05)


def test_inspect_reports_every_problem_at_once_and_writes_nothing(llama, run):
    edit_json(llama / "config.json", intermediate_size=256, hidden_act="relu")
    damaged.backup_beside_weights(llama)
    before = sorted(llama.parent.rglob("*"))
    done = run("inspect", llama, "--json")
    found = json.loads(done.out)
    assert done.code == 2 and all(key in " ".join(found["problems"]) for key in ("intermediate_size", "hidden_act"))
    assert found["parameters"] == reported.tiny().num_parameters() and found["ignored_files"] == [
        "model_old.safetensors"
    ]
    assert sorted(llama.parent.rglob("*")) == before


@pytest.mark.quick
def test_inspect_names_every_broken_file(llama, run):
    damaged.truncated_shard(llama)
    (llama / "model-00001-of-00003.safetensors").write_text(damaged.LFS_POINTER)
    (llama / "generation_config.json").write_text("{,}")
    done = run("inspect", llama)
    assert done.code == 2 and all(
        words in done.out for words in ("LFS pointer", "cut short", "generation_config.json, line 1")
    )
