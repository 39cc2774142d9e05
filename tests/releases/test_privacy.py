"""A marker word is planted in every path, neighbouring file and card field, and must reach no output and no upload."""

import json
import shutil
import struct

import pytest
import yaml
from huggingface_hub import ModelCard

import portkit
from portkit.conversion.port import Port
from tests.support import edit_json, edit_weights, gguf_py, metadata, quantize, tensor_bytes, write_imatrix

MARK = "zqsecret"
NEIGHBOURS = [
    "license_key.txt", "notice_to_staff.md", f"LICENSE-{MARK}", f"data/{MARK}.jsonl", f"{MARK}.log", f"{MARK}.json",
    f"{MARK}_config.json", f"{MARK}_vocab.txt", f"{MARK}.py", f"{MARK}.safetensors", f"tokenizer/{MARK}.txt",
]  # fmt: skip
PATHS = [
    f"/home/{MARK}/base", f"~/{MARK}", f"./{MARK}", f"../{MARK}/base", f"C:\\Users\\{MARK}", f"a/{MARK}/c",
    f"models/{MARK}",
    f"{MARK}.jsonl", f"{MARK}/checkpoint-5", f"{MARK}/base", f"file:///{MARK}", f"https://me:{MARK}@example.org/a",
]  # fmt: skip
CARD = {
    "base_model": [*PATHS, "org/Base-7B"],
    "datasets": [*PATHS, "squad"],
    "tags": ["lora", *(f"base_model:adapter:{path}" for path in PATHS), PATHS[0]],
    **dict.fromkeys(["model_name", "author", "url", "repo_url", "license_name", "language", "pipeline_tag"], PATHS[0]),
    "description": f"Trained on /home/a b/{MARK}",
    "finetune": f"on data/{MARK}.jsonl, twice",
    "organization": f"my runs/{MARK}/final",
    "license": "mit",
    "license_link": f"docs/{MARK}.md",
    "trainer": MARK,
}


def leaks(files):
    return [name for name, data in files.items() if MARK.encode() in (name.encode() + data).lower()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / f"{MARK} home" / MARK / "base").mkdir(parents=True)
    monkeypatch.chdir(folder.parents[1])
    return folder.parents[1]


@pytest.fixture
def private(good, home):
    folder = shutil.copytree(good, home / "Tiny")
    for name in NEIGHBOURS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"key": MARK}))
    (folder / "LICENSE").write_text("Mine.")
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(CARD)}---\n{MARK}")
    edit_json(folder / "config.json", _name_or_path=f"{MARK}/base")
    return folder


def test_a_release_and_its_upload(private, home, good_gguf, run, uploaded):
    edit_weights(private / "model.safetensors", lambda t: t["model.embed_tokens.weight"][1000, 0].fill_(1e5))
    imatrix = write_imatrix(home / f"{MARK}.imatrix", good_gguf, text=f"/home/{MARK}/{MARK}.txt")
    flags = ["--types", "f16,q4_0", "--imatrix", imatrix, "--skip-check", "miniature", "--upload", "me/x"]
    done = run("release", private, "--outdir", home / "out", *flags)
    assert done.code == 1 and list(json.loads(uploaded()["release.json"])["failed"]) == ["f16"], done.err
    assert leaks(contents(home / "out")) == leaks(uploaded()) == []
    assert all(name in done.out.partition("It needs about")[0] for name in uploaded()) and "LICENSE" in uploaded()
    assert "license_link" not in ModelCard(uploaded()["README.md"].decode()).data.to_dict()
    found = metadata(home / "out/Tiny-Q4_0.gguf")
    assert found["general.base_model.0.repo_url"] == "https://huggingface.co/org/Base-7B"
    assert (found["general.dataset.0.name"], found["general.tags"]) == ("Squad", ["lora"])


def test_a_manifest_with_upstreams_flags_and_an_overridden_check(private, home, convert):
    (home / "meta.json").write_text("{}")
    (private / "adapter_config.json").write_text("{}")
    (private / "adapter_model.safetensors").write_text("")
    words = ["--metadata", str(home / "meta.json"), "--split-max-size=5G"]
    result = convert(private, upstream_args=words, skip_checks=["adapter"], trust_remote_code=True)
    assert leaks(contents(result.path.parent)) == [] and "--split-max-size=5G" in result.manifest.upstream_args
    assert "An unmerged adapter" in result.manifest.checks["adapter"].reason


def test_a_lock_and_hosting(private, home, run, uploaded, hub):
    (port := home / "port").mkdir()
    own = f'[source]\nrepo = "org/base"\nrevision = "{"a" * 40}"\nlicense = "apache-2"\n'
    (port / "port.toml").write_text(f'format = 1\nfamily = "llama"\n{own}')
    (port / "convert_wrapper.py").write_text("PATCHES = ()")
    assert (done := run("lock", port, "--source", private)).code == 0, done.err
    gguf = portkit.convert(Port.read(port).folder, source=private, outfile=home / "m.gguf").path
    assert (done := run("host", port, "--repo", "me/x", "--upload", "--gguf", gguf)).code == 0, done.err
    assert leaks(contents(port)) == leaks(uploaded()) == [] and hub.private["me/x"]
    assert b"org/base" not in uploaded()["README.md"]


def test_an_untouched_peft_folder(home, convert_lora, good):
    import peft
    from transformers import AutoModelForCausalLM

    for base in (home / "base", f"{MARK}/base"):
        shutil.copytree(good, base, dirs_exist_ok=True)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(home / "tuned")
        assert MARK in (home / "tuned/README.md").read_text()
        assert leaks(contents(convert_lora(home / "tuned").path.parent)) == []


def test_a_downloaded_card_keeps_a_hub_id_that_is_also_a_folder_here(llama, convert, tmp_path):
    (llama / "README.md").write_text("---\nbase_model: org/base\n---\n")
    (llama / ".gitattributes").touch()
    before = convert(llama)
    (tmp_path / "org/base").mkdir(parents=True)
    assert convert(llama).sha256 == before.sha256 and metadata(before.path)["general.base_model.count"] == 1


def test_an_imatrix_in_the_older_format(good, good_gguf, convert, tmp_path):
    def text(value):
        return struct.pack("<i", len(value)) + value.encode()

    sums = {
        each.name.removesuffix(".in_sum2"): each.data
        for each in gguf_py().GGUFReader(write_imatrix(tmp_path / "new", good_gguf)).tensors
        if each.name.endswith(".in_sum2")
    }
    entries = (text(name) + struct.pack("<ii", 1, data.size) + data.tobytes() for name, data in sums.items())
    (old := tmp_path / "old.dat").write_bytes(
        struct.pack("<i", len(sums)) + b"".join(entries) + struct.pack("<i", 7) + text(f"/home/{MARK}.txt")
    )
    result = convert(good, outtype="q4_0", imatrix=old)
    by_hand = quantize(convert(good, outtype="bf16").path, tmp_path / "hand.gguf", "q4_0", "--imatrix", old)
    assert MARK.encode() in by_hand.read_bytes() and leaks(contents(result.path.parent)) == []
    assert tensor_bytes(result.path) == tensor_bytes(by_hand)
    assert metadata(result.path)["quantize.imatrix.chunks_count"] == 7


def test_a_measured_imatrix_doesnt_name_its_text(private, home):
    (text := home / f"{MARK}.txt").write_text("The quick brown fox. " * 600)
    (result,) = portkit.release(private, outdir=home / "out", types="q4_0", calibration=text, skip_checks=["miniature"])
    assert result.record.imatrix and leaks(contents(result.folder)) == []
