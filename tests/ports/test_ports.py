import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from portkit import InputError
from portkit.conversion.port import Port, PortSettings, builtin_ports
from portkit.patching.registry import wrapper_patches
from portkit.ports.lock import RECIPE_BLOCK, Lock, recipe_block
from portkit.runtime import binaries
from portkit.upstream.tree import pin
from portkit.verification.oracle import MAX_BYTES
from tests.support import BEFORE_LORA_RENAME, ROOT, edit_json, edit_weights, tool

LOCKED = ["gpt2", "pythia_410m", "smollm2_135m_instruct"]


def commands(recipe):
    blocks = re.findall(r"```sh\n(.*?)```", recipe.read_text(), re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


@pytest.fixture(scope="session")
def locked_once(tmp_path_factory):
    return tmp_path_factory.mktemp("locked") / "my port"


@pytest.fixture
def port(hub, good, run, locked_once, tmp_path):
    """A locked port of a tiny model on the hub."""
    hub.add_folder("org/tiny", good, **{"README.md": b'---\nlicense: other\nlicense_name: "a \\"b\\"\\n[x]"\n---\n'})
    if not locked_once.exists():
        assert run("new", locked_once, "--source", "org/tiny").code == 0
        assert (done := run("lock", locked_once)).code == 0, done.err
    return Port.read(shutil.copytree(locked_once, tmp_path / "my port"))


def test_list_says_which_ports_are_proven(run):
    listed = {row["name"]: row for row in json.loads(run("list", "--json").out)}
    assert [name for name, row in listed.items() if row["evidence"].startswith("locked on real weights")] == LOCKED
    assert "not run on its real weights" in listed["nemotron_h_4b_base"]["evidence"]


@pytest.mark.parametrize("name", builtin_ports())
def test_a_recipe_agrees_with_its_wrapper_and_its_lock(name):
    port = Port.read(builtin_ports()[name])
    recipe = port.recipe.read_text()
    assert all(
        f"`{patch.name}`" in recipe
        for kind in ("PATCHES", "SOMETIMES")
        for patch in wrapper_patches(port.wrapper, kind)
    )
    if name in LOCKED:
        lock = Lock.read(port.lock_path)
        assert RECIPE_BLOCK.search(recipe)[0] == recipe_block(lock)
        assert lock.upstream_commit == pin() and port.oracle_path.stat().st_size < MAX_BYTES
    else:
        assert "real weights" in recipe


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.sweep] * ("410m" in name)) for name in LOCKED])
@pytest.mark.sweep
def test_a_recipes_commands_give_the_locked_hash_under_both_transformers(
    name, run, tmp_path, monkeypatch, convert, transformers_4
):
    port = Port.read(builtin_ports()[name])
    expected = Lock.read(port.lock_path).output.sha256
    monkeypatch.chdir(tmp_path)
    transformers_4()  # reproducing is the slow part, so it runs once, under the version that did not make the lock
    assert {"convert", "reproduce"} <= {words[1] for words in commands(port.recipe)}
    for _, *arguments in commands(port.recipe):
        done = run(*arguments)
        assert done.code == 0 and expected in done.out, done.out + done.err


@pytest.mark.parametrize("name", LOCKED)
def test_the_locked_hash_under_transformers_5(name, convert):
    result, lock = convert(name, outtype=None), Lock.read(builtin_ports()[name] / "port.lock")
    assert (result.sha256, list(result.patches), result.warnings) == (lock.output.sha256, lock.patches, ())


@pytest.mark.sweep
def test_the_root_recipe_works_unedited(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = {}
    for program, *arguments in commands(ROOT / "RECIPE.md"):
        if program != "portkit":
            subprocess.run([sys.executable if program == "python" else program, *arguments], check=True)
            continue
        done = run(*arguments)
        printed[" ".join(arguments[:2])] = (done.code, " ".join((done.out + done.err).split()), done.out)
    failing = {command: code for command, (code, *_) in printed.items() if code}
    assert failing.keys() == {"convert distilbert/distilgpt2", "inspect pip-model", "convert pip-model"}
    assert "best first: LlamaForCausalLM (would ignore embedding_gain)" in printed["inspect pip-model"][1]
    assert "first diverge at layer 0" in printed["convert pip-model"][1]
    source = Port.read(tmp_path / "distilgpt2").settings.source.model_dump(exclude_none=True)
    assert json.loads(printed["claim distilgpt2"][2])["source"] == source
    assert run("reproduce", "pip-port", "--source", "pip-model", "--trust-remote-code").code == 0


def test_new_lock_and_reproduce(port, hub, run):
    assert (
        port.settings.source.license == 'a "b"\n[x]' and port.settings.source.revision == hub.refs["org/tiny", "main"]
    )
    before = [path.read_bytes() for path in (port.lock_path, port.oracle_path, port.recipe)]
    assert run("lock", port.folder).code == 0
    assert [path.read_bytes() for path in (port.lock_path, port.oracle_path, port.recipe)] == before
    hub.commit("org/tiny", {"model.safetensors": b"the branch has moved on"})
    assert run("reproduce", port.folder).code == 0
    assert run("new", port.folder, "--source", "org/tiny").code == 2


@pytest.mark.sweep
def test_the_quantizer_is_recorded_and_reproduce_asks_for_the_locks(port, good, run, convert, monkeypatch):
    assert convert(good).manifest.quantizer is None
    theirs = convert(good, outtype="q4_0", runtime=tool("llama-quantize").parent).manifest.quantizer
    assert theirs.sha256 == hashlib.sha256(tool("llama-quantize").read_bytes()).hexdigest()
    assert pin()[:7] in theirs.version and theirs.commit is None
    (settings := port.folder / "port.toml").write_text(settings.read_text().replace("q8_0", "q4_0"))
    assert run("lock", port.folder).code == 0 and Lock.read(port.lock_path).quantizer.commit == pin()
    edit_json(port.lock_path, quantizer={"commit": BEFORE_LORA_RENAME})
    asked, pinned = (
        [],
        tool("llama-quantize").parent,
    )  # a second runtime takes minutes to build, so the pin's stands in for it
    monkeypatch.setattr(binaries, "build", lambda commit, *_: asked.append(commit) or pinned)
    assert run("reproduce", port.folder).code == 0 and BEFORE_LORA_RENAME in asked


def test_a_mismatch_says_what_differs(port, llama, run):
    edit_weights(llama / "model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    edit_json(llama / "config.json", max_position_embeddings=1024)
    edit_json(port.lock_path, libraries={"torch": "1.0"})
    done = run("reproduce", port.folder, "--source", llama)
    assert done.code == 1
    assert all(
        words in done.out for words in ("model.safetensors", "llama.context_length", "output_norm.weight", "was 1.0")
    )


def test_an_edited_oracle_is_noticed(port, run):
    edit_json(port.oracle_path, max_kl={"8-bit": 99})
    done = run("reproduce", port.folder)
    assert done.code == 1 and "oracle.json" in done.out


def test_a_port_that_is_not_proven_is_not_locked(port, llama, run):
    port.wrapper.write_text(
        "from portkit.patching import *\n"
        "hooks = editing_metadata(lambda m: m.update({'{arch}.rope.freq_base': 5.0}))\n"
        "PATCHES = (Patch(status=Ours(), applies=always, hooks=hooks),)\n"
    )
    before = port.lock_path.read_bytes()
    assert run("lock", port.folder).code == 2 and port.lock_path.read_bytes() == before


def test_upload_host_and_fetch(port, hub, run, monkeypatch, tmp_path):
    locked = Lock.read(port.lock_path).output
    assert "write token" in run("host", port.folder, "--repo", "me/gguf", "--upload").err
    monkeypatch.setenv("HF_TOKEN", "writer")
    assert (done := run("host", port.folder, "--repo", "me/gguf", "--upload")).code == 0, done.err
    (hosted,) = Port.read(port.folder).settings.hosted
    files = hub.commits["me/gguf", hosted.revision]
    assert set(files) == {locked.file, f"{locked.file}.manifest.json", "README.md"}
    assert (
        hashlib.sha256(files[locked.file]).hexdigest() == hosted.sha256 == locked.sha256
        and hosted.built_by == "portkit"
    )

    moved = hub.commit("me/gguf", {locked.file: b"other bytes"})
    assert run("fetch", port.folder, "--outfile", tmp_path / "got.gguf").code == 0
    assert (tmp_path / "got.gguf").read_bytes() == files[locked.file]
    hub.tampered[locked.file] = files[locked.file][::-1]
    (tmp_path / "got.gguf").write_bytes(b"older")
    assert run("fetch", port.folder, "--outfile", tmp_path / "got.gguf").code == 1
    assert (tmp_path / "got.gguf").read_bytes() == b"older"

    assert run("host", port.folder, "--repo", "me/gguf", "--revision", "main").code == 1
    assert (
        run("host", port.folder, "--repo", "me/gguf", "--sha256", hashlib.sha256(b"other bytes").hexdigest()).code == 0
    )
    assert [(each.revision, each.built_by) for each in Port.read(port.folder).settings.hosted] == [(moved, "others")]


def test_a_split_model_is_uploaded_with_its_licence_and_fetched(port, hub, run, convert, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "writer")
    split = convert(port.folder, outtype=None, upstream_args=["--split-max-tensors", "8"])
    assert (done := run("host", port.folder, "--repo", "me/gguf", "--upload", "--gguf", split.path)).code == 0, done.err
    card = ModelCard(hub.commits["me/gguf", hub.refs["me/gguf", "main"]]["README.md"].decode())
    assert card.data.license_name == "a-b-x" and card.data.base_model_relation == "quantized"
    assert run("fetch", port.folder, "--outfile", tmp_path / "got/m.gguf").code == 0
    assert [path.read_bytes() for path in sorted(tmp_path.glob("got/*"))] == [each.read_bytes() for each in split.files]
    split.files[1].write_bytes(split.files[1].read_bytes()[:-64] + bytes(64))
    assert run("host", port.folder, "--repo", "me/gguf", "--upload", "--gguf", split.path).code == 1


@pytest.mark.quick
def test_a_claim_follows_the_leaderboards_own_files(run, tmp_path):
    source = Port.read(builtin_ports()["gpt2"]).settings.source.model_dump(exclude_none=True)
    identity = dict(identity_id="gpt-2", eligible=True, benchmark_models=["gpt2"], canonical_source=source)
    for folder in (".github/ci", "data"):
        (tmp_path / folder).mkdir(parents=True)
    config = tmp_path / ".github/ci/benchmark_config.json"
    config.write_text(json.dumps({"models": {"gpt2": {"config": "benchmarks/gpt2.json"}}}))

    def claim(port="gpt2", **changes):
        (tmp_path / "data/model-port-identities.json").write_text(json.dumps({"identities": [identity | changes]}))
        return run("claim", port, "--benchmark-config", config)

    assert (
        json.loads(claim().out).items() >= {"identity_id": "gpt-2", "benchmark_config": "benchmarks/gpt2.json"}.items()
    )
    assert "No eligible identity" in claim(eligible=False).err
    assert "has the source" in claim(canonical_source=source | {"license": "apache-2.0"}).err
    assert "must be 2 to 64" in claim(shutil.copytree(builtin_ports()["gpt2"], tmp_path / "GPT.2")).err


def test_the_claim(run, tmp_path):
    (config := tmp_path / "benchmark.json").write_text(json.dumps({"models": {"nemotron_h_4b_base": {}}}))
    done = run("claim", "nemotron_h_4b_base", "--benchmark-config", config)
    assert "not locked" in done.err
    assert json.loads(done.out) == {
        "schema_version": 1,
        "track": "most_models_ported",
        "benchmark_model": "nemotron_h_4b_base",
        "identity_id": "nemotron_h",
        "source": {
            "repo": "nvidia/Nemotron-H-4B-Base-8K",
            "revision": "faba3b731ad7ea5781b9518ae75fb610a94affcf",
            "license": "nvidia-internal-scientific-research-and-development-model-license",
        },
        "implementation_paths": ["ported_models/nemotron_h_4b_base"],
        "benchmark_config": ".github/ci/benchmark_config.json",
        "recipe": "ported_models/nemotron_h_4b_base/RECIPE.md",
    }
    assert "no entry gpt2" in run("claim", "gpt2", "--benchmark-config", config).err
    folder = shutil.copytree(builtin_ports()["gpt2"], tmp_path / "gpt2", ignore=shutil.ignore_patterns("RECIPE.md"))
    (folder / "port.toml").write_text((folder / "port.toml").read_text().replace('"mit"', '"other"'))
    done = run("claim", folder)
    assert done.code == 1 and "RECIPE.md" in done.err and "license" in done.err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("outtype", "outype", "`outype` is not a known key. Did you mean `outtype`?"),
        (
            "9879c9b5f8bea9051dcb0e68dff21493d67e9d4f",
            "9879c9b",
            "`source.revision` is '9879c9b', but must be all 40 hex digits",
        ),
        ("format = 1", "format = 2", "has format 2"),
        ("format = 1", "", "needs its format number"),
        ("[source]", "[source", "line"),
    ],
)
def test_a_fault_in_a_stored_file_is_named(old, new, words, tmp_path):
    (tmp_path / "port.toml").write_text((ROOT / "tests/released/stored/port.toml").read_text().replace(old, new))
    with pytest.raises(InputError, match=re.escape(words)):
        Port.read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_port_toml_as_windows_saves_it(encoding, tmp_path):
    sample = ROOT / "tests/released/stored/port.toml"
    (tmp_path / "port.toml").write_text(sample.read_text(), encoding, newline="\r\n")
    assert Port.read(tmp_path).settings == PortSettings.read(sample)


def test_fetch_and_lock_replace_only_portkits_own_files(port, hub, run, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "writer")
    assert run("host", port.folder, "--repo", "me/gguf", "--upload").code == 0 and hub.private["me/gguf"]
    (mine := tmp_path / Lock.read(port.lock_path).output.file).write_text("Mine")
    done = run("fetch", port.folder, "--outfile", tmp_path)
    assert done.code == 2 and "--overwrite" in done.err and mine.read_text() == "Mine"
    assert run("fetch", port.folder, "-o", tmp_path, "--overwrite").code == 0 and mine.read_bytes()[:4] == b"GGUF"
    hub.commit("me/theirs", {mine.name: b"Theirs"})
    assert "--overwrite" in run("host", port.folder, "--repo", "me/theirs", "--upload").err
    edit_json(port.oracle_path, max_kl={"8-bit": 99})
    assert "oracle.json would be replaced" in run("lock", port.folder).err
