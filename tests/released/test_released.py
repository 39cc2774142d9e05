"""What was written against the release d149aa5 works on today's code.

Everything else in this folder was written for, or by, that commit. Never make it again with later code: add to it.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from portkit.conversion.manifest import Manifest
from portkit.intake.port import PortSettings
from portkit.ports.lock import Lock
from portkit.verification.oracle import Oracle

HERE = Path(__file__).parent
KINDS = {"port.toml": PortSettings, "port.lock": Lock, "oracle.json": Oracle, "manifest.json": Manifest}


def python(*arguments):
    done = subprocess.run([sys.executable, "-P", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_name_parameter_command_and_flag_is_still_there():
    then, now = json.loads((HERE / "surface.json").read_text()), json.loads(python(HERE / "surface.py"))
    assert then["names"].keys() <= now["names"].keys()
    for name, before in then["names"].items():
        after = now["names"][name]
        positional = [[each for each in side if " POSITIONAL" in each] for side in (before, after)]
        assert set(before) <= set(after) and positional[1][: len(positional[0])] == positional[0], name
        assert all(each.endswith("optional") for each in set(after) - set(before)), name
    assert all(set(flags) <= set(now["commands"][command]) for command, flags in then["commands"].items())


def test_a_program_sees_the_same_values_and_json_keys(tmp_path):
    then, now = json.loads((HERE / "program.json").read_text()), json.loads(python(HERE / "program.py", tmp_path))
    assert now["values"] == then["values"]
    assert {command: set(keys) - set(now["keys"][command]) for command, keys in then["keys"].items()} == {
        command: set() for command in then["keys"]
    }


def test_a_wrapper_run_by_its_path_gives_its_locked_hash(tmp_path):
    printed = python(HERE / "port/convert_wrapper.py", HERE / "model", "--outfile", tmp_path)
    assert json.loads((HERE / "port/port.lock").read_text())["output"]["sha256"] in printed


@pytest.mark.parametrize(
    "path", sorted(p.relative_to(HERE).as_posix() for name in KINDS for p in HERE.glob(f"*/{name}"))
)
def test_a_stored_file_opens_whole(path):
    stored = (tomllib.loads if path.endswith(".toml") else json.loads)((HERE / path).read_text())
    assert stored["format"] == 1
    assert KINDS[Path(path).name].read(HERE / path).model_dump(mode="json", exclude_unset=True) == stored
