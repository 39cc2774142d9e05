import hashlib
import json
import re

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import portkit
from portkit.checkpoint.hub import client
from portkit.checkpoint.small_files import files_the_converter_reads, is_small
from portkit.checkpoint.source import Source, open_source
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.inputs import damaged, reported
from tests.support import edit_json, edit_weights, metadata, tensor_bytes


@pytest.mark.quick
def test_a_branch_is_pinned_and_only_the_needed_files_are_downloaded(hub, good, convert):
    others = ["train.json", "data/tokenized.txt", "eval/log.yaml", "fp8/model.safetensors", "fp8/config.json"]
    rubbish = dict.fromkeys(
        ["pytorch_model.bin", "onnx/model.onnx", "optimizer.pt", "modeling.py", "a.gguf", *others], b"x"
    )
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
    offline = convert("org/tiny")
    assert offline.sha256 == online.sha256 and online.manifest.source.revision in offline.warnings[0]


def test_offline_it_finds_what_other_programs_downloaded(hub, good, convert, monkeypatch):
    commit = hub.add_folder("org/tiny", good)
    hub.add_folder("org/same", good)
    for file in good.iterdir():
        hf_hub_download("org/tiny", file.name)
    expected = tensor_bytes(convert("org/same").path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    result = convert("org/tiny")
    assert result.manifest.source.revision == commit and commit in result.warnings[0]
    assert tensor_bytes(result.path) == expected
    with pytest.raises(portkit.ConversionError, match="HF_HUB_OFFLINE is set"):
        convert("org/other")


@pytest.mark.parametrize(
    ("request_", "status", "headers"),
    [
        ("GET /api", 429, {"RateLimit": '"api";r=0;t=1'}),
        ("GET /api", 503, {"Retry_After": 1}),
        ("GET .*safetensors", 503, {"Retry_After": 1}),
    ],
)
def test_it_waits_as_a_busy_hub_asks(request_, status, headers, hub, good, monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0)
    hub.commit("org/tiny", {"model.safetensors": b"older"})
    open_source("org/tiny")
    commit, hub.asked = hub.add_folder("org/tiny", good), []
    hub.busy[request_] = [(status, headers)]
    assert (source := open_source("org/tiny")).revision == commit and not source.caveat
    assert source.path("model.safetensors").read_bytes() == (good / "model.safetensors").read_bytes()
    first, second, *_ = (time for time, asked in hub.asked if re.search(request_, asked))
    assert second - first >= 1


@pytest.mark.quick
def test_a_wait_of_no_seconds_doesnt_use_up_the_tries_at_once(hub, good, monkeypatch):
    waits = []
    monkeypatch.setattr(client, "FIRST_WAIT", 1)
    monkeypatch.setattr("tenacity.nap.time.sleep", waits.append)
    hub.add_folder("org/tiny", good)
    hub.busy["api"] = [(429, {"RateLimit": '"api";r=0;t=0'})] * 4
    assert open_source("org/tiny").revision and [each for each in waits if each] == [1, 2, 4, 8]


@pytest.mark.quick
def test_a_hub_that_stays_busy(hub, good, run, tmp_path):
    commit = hub.add_folder("org/tiny", good)
    hub.busy["api"] = [(429, {"Retry_After": 3600})]
    assert (done := run("inspect", "org/tiny")).code == 1 and "in 60 minutes" in done.err
    open_source("org/tiny")
    hub.busy["api"] = [(503, {"Retry_After": 0})] * client.TRIES
    done = run("inspect", "org/tiny")
    assert "Trying again" in done.err and f"commit {commit}, as remembered" in done.out


@pytest.mark.quick
@pytest.mark.parametrize(
    ("address", "branch", "subfolder"),
    [
        ("https://huggingface.co/org/tiny/tree/main", "main", None),
        ("huggingface.co/org/tiny?library=transformers", "main", None),
        ("https://hf.co/org/tiny/tree/refs%2Fpr%2F1/a%20b/", "refs/pr/1", "a b"),
        ("https://huggingface.co/org/tiny/blob/refs/pr/1/a%20b/config.json#L3", "refs/pr/1", "a b"),
    ],
)
def test_a_pasted_address(address, branch, subfolder, hub):
    hub.commit("org/tiny", {"config.json": b"{}"})
    hub.commit("org/tiny", {"a b/config.json": b"[]"}, "refs/pr/1")
    source = open_source(address)
    assert (source.repo, source.revision, source.subfolder) == ("org/tiny", hub.refs["org/tiny", branch], subfolder)
    assert source.path("config.json").read_text() == ("[]" if subfolder else "{}")


@pytest.mark.sweep
def test_a_subfolder_on_every_command(hub, case, run, tmp_path):
    folder = case("lora_ok")
    hub.commit("org/run", {f"checkpoint-5/{p.relative_to(folder)}": p.read_bytes() for p in folder.glob("*/*.*")})
    inner, out = ["--subfolder", "checkpoint-5/base"], tmp_path / "out"
    assert "checkpoint-5/base" in run("inspect", "org/run", "--subfolder", "base").err
    assert run("inspect", "org/run", *inner).code == 0
    made = json.loads(run("convert", "org/run", *inner, "-o", f"{out}/", "--outtype", "f32", "--json").out)
    assert made["manifest"]["source"]["subfolder"] == inner[1] and made["path"].endswith(
        "run-checkpoint-5-base-F32.gguf"
    )
    assert run("verify", made["path"], "--source", folder, "--subfolder", "base").code == 0
    base = ["--base", "org/run", "--base-subfolder", inner[1], "--skip-check", "miniature"]
    assert run("convert-lora", "org/run", "--subfolder", "checkpoint-5/adapter", *base, "-o", out).code == 0
    assert run("new", tmp_path / "port", "--source", "org/run", *inner).code == 0
    assert portkit.inspect(tmp_path / "port").source == "org/run/checkpoint-5/base"


@pytest.mark.quick
def test_every_file_that_the_pin_reads_beside_a_config_is_fetched():
    texts = (path.read_text() for path in ensure_tree(pin()).glob("conversion/*.py"))
    names = {name for text in texts for name in re.findall(r"""dir_model ?/ ?["']([\w.-]+)["']""", text)}
    small = sorted(filter(is_small, names - {"modules.json"}))
    assert len(small) > 20 and files_the_converter_reads(Source(()), small) == small


def test_a_server_that_ignores_ranges_is_hung_up_on(hub, llama):
    edit_weights(llama / "model.safetensors", lambda tensors: tensors | {"mtp.big": torch.ones(2**24)})
    hub.add_folder("org/tiny", llama)
    hub.ranges, hub.rate = False, 2**26
    assert portkit.inspect("org/tiny").parameters > 2**24 and hub.served["model.safetensors"] < 2**24
    with pytest.raises(portkit.ConversionError, match="without --stream"):
        client.HubFile.at(*open_source("org/tiny").on_hub("model.safetensors")).read(2**25, 8)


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
