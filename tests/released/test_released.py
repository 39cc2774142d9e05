"""What was written against a release works on today's code.

The files in this folder were written for, or by, the release d149aa5, and those in 168886c/ for that one. Never make
them again with later code: add a folder for each new release.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import portkit
from portkit.conversion.manifest import ImatrixManifest, Manifest
from portkit.conversion.port import PortSettings
from portkit.ports.lock import Lock
from portkit.releases.record import Release
from portkit.verification.oracle import Oracle

HERE = Path(__file__).parent
RELEASES = pytest.mark.parametrize("folder", [HERE, HERE / "168886c"], ids=["d149aa5", "168886c"])
KINDS = {
    "port.toml": PortSettings,
    "port.lock": Lock,
    "oracle.json": Oracle,
    "manifest.json": Manifest,
    "imatrix-manifest.json": ImatrixManifest,
    "release.json": Release,
}


def python(*arguments):
    done = subprocess.run([sys.executable, "-P", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@RELEASES
@pytest.mark.sweep
def test_a_program_sees_the_same_values_and_json_keys(folder, tmp_path):
    then, now = json.loads((folder / "program.json").read_text()), json.loads(python(folder / "program.py", tmp_path))
    if "files" in then["values"]:  # CHANGELOG.md: a release has more files for Ollama, and its own name in the metadata
        then["values"]["files"] = sorted([*then["values"]["files"], "params", "template"])
        named = portkit.convert(HERE / "model", outtype="q8_0", model_name="model", outfile=tmp_path / "named.gguf")
        unnamed = portkit.convert(HERE / "model", outtype="q8_0", outfile=tmp_path / "unnamed.gguf")
        assert unnamed.sha256 == then["values"]["q8_0"]
        then["values"]["q8_0"] = named.sha256
        assert now["values"]["imatrix"].pop(1) >= then["values"]["imatrix"].pop(1)  # and the default text is longer
    assert now["values"] == then["values"]
    assert {command: set(keys) - set(now["keys"][command]) for command, keys in then["keys"].items()} == {
        command: set() for command in then["keys"]
    }


@RELEASES
def test_a_wrapper_run_by_its_path_gives_its_locked_hash(folder, tmp_path):
    printed = python(folder / "port/convert_wrapper.py", HERE / "model", "--outfile", tmp_path)
    assert json.loads((folder / "port/port.lock").read_text())["output"]["sha256"] in printed


@pytest.mark.parametrize("path", sorted(p.relative_to(HERE).as_posix() for name in KINDS for p in HERE.rglob(name)))
def test_a_stored_file_opens_whole(path):
    stored = (tomllib.loads if path.endswith(".toml") else json.loads)((HERE / path).read_text())
    assert KINDS[Path(path).name].read(HERE / path).model_dump(mode="json", exclude_unset=True) == stored
