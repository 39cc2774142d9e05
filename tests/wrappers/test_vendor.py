import os
import subprocess
import sys

from portkit.system.cache import cache_dir
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

SCRIPT = """
import sys, pathlib
from portkit.wrappers import vendor

vendor.load(pathlib.Path(sys.argv[1]))
import library
"""


def test_the_converters_bytecode_goes_to_the_cache_and_a_librarys_stays_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTKIT_CACHE", str(tmp_path / "cache"))  # the usual one has it from earlier runs
    (tmp_path / "library.py").touch()
    tree = ensure_tree(pin())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    subprocess.run([sys.executable, "-c", SCRIPT, tree], cwd=tmp_path, env=environment, check=True)
    assert list(tmp_path.glob("__pycache__/library.*.pyc"))
    assert list(cache_dir("bytecode", *tree.parts[1:]).rglob("gguf_writer.*.pyc"))
    assert not list(tree.rglob("__pycache__"))
