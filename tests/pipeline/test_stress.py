"""A conversion while its source, its machine or its surroundings misbehave."""

import json
import os
import resource
import signal
import subprocess
import sys
from functools import partial

import pytest

import portkit
from portkit.runtime.build import PROBE
from portkit.system.worker import Worker
from tests.inputs import reported
from tests.support import cli, edit_json, metadata, tool

COMMAND = [sys.executable, "-m", "portkit"]
QUICKLY = ["--no-verify", "--skip-check", "miniature"]


class At(portkit.Reporter):
    """Acts when the converter is about to start."""

    def __init__(self, act):
        self.act = act

    def step(self, text):
        if "starting llama.cpp's converter" in text:
            self.act()


def rewrite(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(bytes(2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [rewrite, lambda path: os.truncate(path, 5000), os.remove])
def test_weights_that_change_during_the_run(change, llama, convert, tmp_path):
    with pytest.raises(portkit.ConversionError, match=r"model\.safetensors changed during the conversion"):
        convert(llama, reporter=At(partial(change, llama / "model.safetensors")))
    assert not list((tmp_path / "out").iterdir())


def test_a_chmod_or_a_new_link_is_no_change(llama, convert, tmp_path):
    def touch():
        (llama / "config.json").chmod(0o400)
        (tmp_path / "link").hardlink_to(llama / "model.safetensors")

    assert convert(llama, reporter=At(touch)).sha256 == convert(llama).sha256


def test_an_output_that_is_split_otherwise_replaces_the_older(good, convert, tmp_path):
    def names(*flags):
        result = convert(good, outfile=tmp_path / "out/m.gguf", upstream_args=flags)
        return sorted(path.name for path in (tmp_path / "out").glob("*.gguf")), result

    names()
    for flags in (["--split-max-tensors", "8"], ["--split-max-tensors", "12"]):
        found, result = names(*flags)
        assert found == [path.name for path in result.files] and not result.warnings
    result.files[1].write_text("mine")
    found, last = names()
    assert found == [result.files[1].name, "m.gguf"] and found[0] in last.warnings[0]


@pytest.mark.sweep
def test_more_shards_than_open_files(tmp_path):
    model = reported.tiny(num_hidden_layers=12)
    reported.save(folder := tmp_path / "model", model)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size=1)
    command = [*COMMAND, "convert", folder, "-o", tmp_path / "m.gguf", *QUICKLY, "--", "--split-max-tensors", "1"]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("m-*.gguf"))) == len(list(folder.glob("*.safetensors"))) > 100


@pytest.mark.quick
@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, 10**9) for key in ("head_dim", "hidden_size", "intermediate_size", "num_key_value_heads")),
        ("max_position_embeddings", 10**12),
        ("num_hidden_layers", 10_000),
    ],
)
def test_a_huge_count_is_refused_before_any_job(key, value, llama, convert, monkeypatch):
    monkeypatch.setattr(Worker, "run", None)
    edit_json(llama / "config.json", **{key: value})
    with pytest.raises(portkit.InputError, match=f"{key} (is|=) {value}"):
        convert(llama)


@pytest.mark.quick
@pytest.mark.parametrize("rule", ["(?:.|.){1,20}(?!)", "(1+)+x", None])
def test_a_tokenizer_that_would_take_for_ever(rule, llama, convert):
    document = json.loads((llama / "tokenizer.json").read_text())
    if rule:
        split = {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}
        document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, document["pre_tokenizer"]]}
    else:
        document["added_tokens"].append(document["added_tokens"][0] | {"id": 10**9, "content": "<far>"})
    (llama / "tokenizer.json").write_text(json.dumps(document))
    with pytest.raises(portkit.InputError, match=r"tokenizer\.json has (a rule|the token id)"):
        convert(llama)


def test_bookkeeping_may_be_huge(llama, convert):
    before = convert(llama).sha256
    edit_json(llama / "config.json", num_parameters=7 * 10**9, model_size=7 * 10**9, num_training_tokens=10**12)
    assert convert(llama).sha256 == before


def test_a_runtime_that_is_killed_is_no_fault_of_the_file(good, good_gguf, tmp_path, run):
    (tmp_path / "llama-perplexity").symlink_to(tool("llama-perplexity"))
    (tmp_path / PROBE).write_text("#!/bin/sh\nkill -9 $$\n")
    (tmp_path / PROBE).chmod(0o755)
    done = run("verify", good_gguf, "--source", good, "--runtime", tmp_path)
    assert done.code == 1 and "killed, probably for lack of memory" in done.err and "FAILED" not in done.out


@pytest.mark.quick
def test_text_from_a_checkpoint_is_shown_escaped(llama, run):
    edit_json(llama / "config.json", architectures=["\x1b]0;title\x07\x9b2J"], num_hidden_layers=-1)
    (llama / "model\x1b[2J.safetensors").touch()
    shown = (done := run("inspect", llama)).out + done.err
    assert r"\x1b]0;title\x07\x9b2J" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("outtype", "given", "written"),
    [
        ("auto", "out/", "out/my-{ftype}-BF16.gguf"),
        ("q4_0", "out/", "out/my-{ftype}-Q4_0.gguf"),
        ("q8_0", "{ftype}/m.gguf", "q8_0/m.gguf"),
        ("auto", "{FTYPE}/", "BF16/my-{ftype}-BF16.gguf"),
    ],
)
def test_only_the_outfile_is_a_template(outtype, given, written, llama, convert, tmp_path):
    folder = llama.rename(tmp_path / "my-{ftype}")
    assert convert(folder, outtype=outtype, outfile=f"{tmp_path}/{given}").path == tmp_path / written


@pytest.mark.sweep
def test_an_accent_in_an_ascii_locale_with_stdout_closed(good, tmp_path):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [*COMMAND, "convert", good, "-o", tmp_path / "é.gguf", "--model-name", "modèle", *QUICKLY]
    done = subprocess.run(command, env=ascii_only, preexec_fn=partial(os.close, 1), stderr=subprocess.PIPE)
    assert done.returncode == 0 and metadata(tmp_path / "é.gguf")["general.name"] == "modèle", done.stderr


@pytest.mark.quick
def test_a_reader_that_has_gone_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    assert subprocess.run([*COMMAND, "list"], stdout=writing, stderr=subprocess.PIPE).stderr == b""


def test_ctrl_c_during_the_imports(tmp_path):
    interrupt = (
        f"lambda event, args: event == 'import' and args[0] == 'pydantic' and os.kill(os.getpid(), {signal.SIGINT:d})"
    )
    (tmp_path / "sitecustomize.py").write_text(f"import os, sys\nsys.addaudithook({interrupt})")
    done = cli("list", env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr) == (130, "")


def test_the_kept_worker_follows_the_callers_umask(good, convert):
    usual = os.umask(0o022)
    try:
        for mask in (0o027, 0o002):
            os.umask(mask)
            assert convert(good).path.stat().st_mode & 0o777 == 0o666 & ~mask
    finally:
        os.umask(usual)


@pytest.mark.sweep
def test_a_cache_whose_files_are_cut_in_half_is_rebuilt(good, tmp_path):
    def convert():
        done = cli(
            "convert",
            good,
            "--no-verify",
            "--outtype",
            "q8_0",
            "-o",
            tmp_path / "m.gguf",
            env={"PORTKIT_CACHE": str(cache)},
        )
        assert done.returncode == 0, done.stderr
        return (tmp_path / "m.gguf").read_bytes()

    cache = tmp_path / "cache"
    expected, files = convert(), {path: path.stat().st_size for path in cache.rglob("*") if path.is_file()}
    for path, size in files.items():
        os.truncate(path, size // 2)
    assert convert() == expected and {".so", ".pyc"} <= {path.suffix for path in files}
    assert all(path.stat().st_size == size for path, size in files.items() if path.suffix == ".so")


@pytest.mark.sweep
def test_a_read_only_cache(good, convert, tmp_path):
    (cache := tmp_path / "cache").mkdir(0o555)
    # Root may write anywhere, unless it gives that up.
    plain = ["setpriv", "--bounding-set", "-dac_override", "--inh-caps", "-dac_override"] * (os.geteuid() == 0)
    command = [*plain, *COMMAND, "convert", good, "--no-verify", "--outtype", "q8_0", "-o", tmp_path / "m.gguf"]
    done = subprocess.run(command, env=os.environ | {"PORTKIT_CACHE": str(cache)}, capture_output=True, text=True)
    assert done.returncode == 0 and not list(cache.iterdir()), done.stderr
    assert (tmp_path / "m.gguf").read_bytes() == convert(good, outtype="q8_0").path.read_bytes()
