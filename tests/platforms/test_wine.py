"""The wheel in Windows' own Python, under Wine, against the same on this machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from portkit.system.cache import cache_dir
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.support import ROOT

pytestmark = pytest.mark.platforms
HERE = Path(__file__).parent
MINGW = "x86_64-w64-mingw32-g++-posix"


def output(*command, **env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, errors="replace", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """It has no git, so its cache is given llama.cpp's files."""
    if not Path(os.environ.get("WINE_PYTHON", "~/.cache/wine-python")).expanduser().exists():
        output(HERE / "wine", "--setup")
    output(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder := tmp_path_factory.mktemp("wheel"))
    output(HERE / "wine", "--install", *folder.iterdir())

    def run(cache, *arguments, **env):
        if not (tree := cache / "llama.cpp" / pin()).exists():
            shutil.copytree(ensure_tree(pin()), tree, ignore=shutil.ignore_patterns(".git"))
        return json.loads(output(HERE / "wine", *arguments, PORTKIT_CACHE=f"Z:{cache}", **env))

    return run


def test_the_same_bytes_and_manifests_with_neither_git_nor_a_compiler(wine, tmp_path):
    here = output(sys.executable, HERE / "smoke.py", PORTKIT_CACHE=str(tmp_path / "linux"))
    assert wine(tmp_path / "windows", HERE / "smoke.py") == json.loads(here)


@pytest.mark.parametrize("way", ["kill", "interrupt"])
def test_no_worker_is_left_and_the_older_file_stays(way, wine, tmp_path):
    (older := tmp_path / "m.gguf").write_text("older")
    found = wine(tmp_path / "cache", HERE / "interrupted.py", way, "tests/released/model", f"Z:{older}")
    assert found["workers"] and not found["left"] and "Traceback" not in found["said"]
    assert older.read_text() == "older"


def test_a_runtime_built_by_mingw_quantizes_and_verifies(wine):
    output(sys.executable, HERE / "cross_build.py", PORTKIT_CACHE=str(cache := cache_dir("mingw")))
    libraries = (output(MINGW, f"-print-file-name={name}") for name in ("libstdc++-6.dll", "libwinpthread-1.dll"))
    path = ";".join(f"Z:{Path(each.strip()).parent}" for each in libraries)
    assert "port.gguf" in wine(cache, HERE / "smoke.py", "--compile", WINEPATH=path)
