"""Code that Python may not compile in place is compiled once, into the cache."""

import importlib
import py_compile
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from portkit.system.bytecode import bytecode_in_cache, libraries_are_compiled

pytestmark = pytest.mark.quick


def test_a_library_without_bytecode_gets_it_in_the_cache_and_not_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "uncompiled.py").write_text("VALUE = 1")
    with bytecode_in_cache(), bytecode_in_cache():
        assert importlib.import_module("uncompiled").VALUE == 1
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.pyc")] == ["cache"]
    assert sys.dont_write_bytecode


def test_missing_bytecode_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path))
    assert not libraries_are_compiled()
    py_compile.compile(Path(find_spec("transformers").origin).with_name("modeling_utils.py"))
    assert libraries_are_compiled()
