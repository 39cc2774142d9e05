"""A name that portkit derived replaces only portkit's own unchanged file from the same source."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

import portkit
from tests.inputs import reported
from tests.support import edit_weights, tool, write_imatrix

QUICKLY = dict(skip_checks=["miniature"])
UNPROVEN = dict(QUICKLY, verify=False)
SPLIT = ["--split-max-tensors", "8"]


class NoWork(portkit.Reporter):
    def step(self, text):
        assert "converter" not in text and "calibration" not in text


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def out(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def runs(good, tmp_path):
    first, second = (shutil.copytree(good, tmp_path / name / "final") for name in ("run1", "run2"))
    edit_weights(second / "model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(2))
    return first, second


@pytest.mark.parametrize(
    ("first", "second"),
    [({}, {}), (dict(outtype="q4_0"),) * 2, ({}, dict(upstream_args=SPLIT)), (dict(upstream_args=SPLIT), {})],
)
def test_another_runs_output_stays(first, second, runs, out):
    portkit.convert(runs[0], **first, **UNPROVEN)
    before = contents(out)
    with pytest.raises(portkit.InputError, match=r"final-\w+.*another source.*--overwrite"):
        portkit.convert(runs[1], reporter=NoWork(), **second, **UNPROVEN)
    assert contents(out) == before
    portkit.convert(runs[0], model_name="Again", **first, **UNPROVEN)
    result = portkit.convert(runs[1], overwrite=True, **second, **UNPROVEN)
    assert sorted(out.glob("*.gguf")) == list(result.files)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["llama-BF16.gguf", "llama-BF16.gguf.manifest.json"])
def test_a_foreign_file_stays(name, llama, out, run):
    (out / name).write_text("Mine")
    done = run("convert", llama, "--outfile", out)
    assert done.code == 2 and "--overwrite" in done.err and contents(out) == {name: b"Mine"}


def test_an_edited_output_stays_unless_it_is_named(llama, out):
    path = portkit.convert(llama, **UNPROVEN).path
    path.write_bytes(edited := path.read_bytes().replace(b"Llama", b"Mine!"))
    with pytest.raises(portkit.InputError, match="--overwrite"):
        portkit.convert(llama, **UNPROVEN)
    assert path.read_bytes() == edited
    assert portkit.convert(llama, outfile=path, **UNPROVEN).path.read_bytes() != edited


def test_a_file_that_appears_during_the_run_stays(llama, out):
    class Other(portkit.Reporter):
        def step(self, text):
            if text == "Hashing the source":
                (out / "llama-BF16.gguf").write_text("Mine")

    with pytest.raises(portkit.InputError, match="--overwrite"):
        portkit.convert(llama, reporter=Other(), **UNPROVEN)
    assert contents(out) == {"llama-BF16.gguf": b"Mine"}


@pytest.mark.sweep
def test_an_imatrix_stays(runs, out, tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(reported.prose()[:120]))
    options = dict(calibration=text, **QUICKLY)
    for name in ("m.imatrix", "final.imatrix.gguf"):
        (out / name).write_text("Mine")
    with pytest.raises(portkit.InputError, match=r"m\.imatrix would be replaced"):
        portkit.convert(runs[0], outtype="q4_0", outfile="m.gguf", reporter=NoWork(), **options)
    with pytest.raises(portkit.InputError, match=r"final\.imatrix\.gguf would be replaced"):
        portkit.imatrix(runs[0], reporter=NoWork(), **options)
    for overwrite in (True, False):
        portkit.convert(runs[0], outtype="q4_0", outfile="m.gguf", overwrite=overwrite, **options)
    portkit.imatrix(runs[0], overwrite=True, **options)
    with pytest.raises(portkit.InputError, match="another source"):
        portkit.imatrix(runs[1], **options)


@pytest.mark.parametrize("layers", [1, 6])
def test_an_imatrix_of_a_model_with_other_layers(layers, good_gguf, convert, tmp_path):
    other = reported.save(tmp_path / "other", reported.tiny(num_hidden_layers=layers))
    with pytest.raises(portkit.InputError, match=f"values for 2 layers, and this model has {layers}"):
        convert(other, outtype="q4_0", imatrix=write_imatrix(tmp_path / "imatrix", good_gguf))


@pytest.mark.quick
def test_a_file_that_is_no_imatrix(good, convert):
    with pytest.raises(portkit.InputError, match=r"config\.json is not an imatrix"):
        convert(good, outtype="q4_0", imatrix=good / "config.json")


def test_a_folder_named_in_latin_1(good, tmp_path):
    folder = shutil.copytree(good, tmp_path / os.fsdecode(b"mod\xe8le"))
    result = portkit.convert(folder, outtype="q4_0", outfile=f"{folder}/out/", verify=True, **QUICKLY)
    assert result.path.name == "mod_le-Q4_0.gguf" and result.report.passed and result.report.complete
    with pytest.raises(portkit.InputError, match="not valid UTF-8"):
        portkit.convert(folder, outfile=f"{folder}.gguf", reporter=NoWork())


@pytest.mark.sweep
def test_a_full_disk_during_the_proof_is_no_verdict(good, tmp_path):
    tool("llama-perplexity")
    flags = ["--outtype", "q8_0", "--verify", "--skip-check", "miniature", "-o", tmp_path / "m.gguf"]
    done = subprocess.run(
        [sys.executable, "-m", "portkit", "convert", good, *flags],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
    )
    assert done.returncode == 1 and "ran out of disk space" in done.stderr and "same model" not in done.stderr
