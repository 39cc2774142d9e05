"""Whatever a config or a stored file holds, reading it ends in a result or in an error of ours."""

import json
import random
import shutil
import tomllib
from contextlib import suppress

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from portkit import InputError
from portkit.checkpoint.adapter import check_adapter
from portkit.checkpoint.read import read_adapter
from portkit.checkpoint.source import open_source
from portkit.checks import Findings
from portkit.conversion.context import new_context
from portkit.conversion.manifest import Manifest
from portkit.conversion.port import PortSettings
from portkit.conversion.reading import read_checkpoint
from portkit.conversion.target import resolve_target
from portkit.options import Options
from portkit.ports.lock import Lock
from portkit.upstream.tree import pin
from portkit.verification.oracle import Oracle
from tests.support import ROOT

pytestmark = pytest.mark.quick
RELEASED = ROOT / "tests/released"
VALUES = [None, True, -1, 0, 10**30, 1.5, float("nan"), "", "x", "\ud800", [], [[]], ["x"], [1], {}, {"x": {}}]


def read_model(path):
    options = Options(upstream=pin())  # with that option, no worker is asked
    read_checkpoint(new_context(resolve_target(path.parent, options), options))


def read_lora(path):
    check_adapter(read_adapter(open_source(path.parent), Findings()), Findings())


READERS = {
    "stored/manifest.json": Manifest.read,
    "stored/oracle.json": Oracle.read,
    "stored/port.lock": Lock.read,
    "stored/port.toml": PortSettings.read,
    "adapter/adapter_config.json": read_lora,
    **{f"model/{name}.json": read_model for name in ("config", "generation_config", "tokenizer_config", "tokenizer")},
}


def with_other_value(node, chance):
    if not isinstance(node, (dict, list)) or not node:
        return chance.choice(VALUES)
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    node[key] = with_other_value(node[key], chance) if chance.random() < 0.6 else chance.choice(VALUES)
    return node


@pytest.mark.parametrize("name", READERS)
@settings(max_examples=40)
@given(st.integers(0, 2**32).map(random.Random))
def test_a_damaged_file(name, tmp_path, chance):
    shutil.copytree((original := RELEASED / name).parent, tmp_path, dirs_exist_ok=True)
    raw, path = original.read_bytes(), tmp_path / original.name
    at = chance.randrange(len(raw))
    path.write_bytes(raw[:at] + chance.randbytes(chance.randint(0, 2)) + raw[at + chance.choice([0, 1, len(raw)]) :])
    with suppress(TypeError, ValueError):  # TOML can't hold every value
        load, dump = (tomllib.loads, tomlkit.dumps) if name.endswith("toml") else (json.loads, json.dumps)
        if chance.random() < 0.8:
            path.write_text(dump(with_other_value(load(raw.decode()), chance)))
    try:
        READERS[name](path)
    except InputError as error:
        assert str(error).count("\n") < 20 and "Traceback" not in str(error)
