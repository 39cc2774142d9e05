"""The platform wheel, and the runtime's plug-in backends."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import portkit
from portkit.events import SILENT
from portkit.runtime.binaries import open_runtime
from portkit.runtime.build import build_backend
from portkit.upstream.tree import pin
from tests.inputs import reported
from tests.support import ROOT


@pytest.mark.sweep
def test_the_wheel_converts_and_proves_with_no_compiler_git_cache_or_network(convert, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, env=os.environ | {"HATCH_BUILD_HOOKS_ENABLE": "true"}, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert not wheel.name.endswith("-any.whl") and "portkit_bundle/llama.cpp/LICENSE" in names
    assert sum("ggml-cpu-" in name for name in names if "/runtime/" in name) > 1
    venv.create(home := tmp_path / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", "--no-index", wheel]
    subprocess.run(pip, check=True)
    # It borrows the dependencies. Python doesn't follow a borrowed folder's own .pth files, which lead to this clone.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    model = reported.tiny(hidden_size=256, intermediate_size=512, head_dim=64, initializer_range=0.05)
    folder = reported.save(tmp_path / "model", model.bfloat16())
    command = [home / "bin/portkit", "convert", folder, "--outtype", "q4_k_m", "--strict", "--json"]
    bare = {"PATH": "", "HOME": str(tmp_path / "home")}
    offline = [shutil.which("unshare"), "--map-root-user", "--net"]
    done = subprocess.run([*offline, *command], env=bare, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["manifest"]["verdict"] == "proven" and result["sha256"] == convert(folder, outtype="q4_k_m").sha256
    assert "Compiling" not in done.stderr and not list((tmp_path / "home").rglob("*.so"))
    kernel = "from portkit.quantization import quantizers; assert quantizers.kernel('BF16', 'Q4_K')"
    subprocess.run([home / "bin/python", "-c", kernel], env=bare, cwd=tmp_path, check=True)


@pytest.mark.sweep
def test_a_backend_is_built_and_loaded_as_a_plug_in(good_gguf, tmp_path):
    """RPC stands in for CUDA, which takes the same path and needs a GPU."""
    runtime = replace(open_runtime(None, SILENT), backend=build_backend("rpc", pin()))
    evaluation = runtime.engine(tmp_path, device="RPC0").load(good_gguf)  # naming a device loads the plug-ins
    assert f"loaded RPC backend from {runtime.backend}" in evaluation.log


def test_a_library_in_the_working_folder_is_not_loaded(good, good_gguf, tmp_path, monkeypatch):
    (tmp_path / "planted.c").write_text(
        f'#include <stdio.h>\n__attribute__((constructor)) void run(void) {{ fopen("{tmp_path}/ran", "w"); }}'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "planted.c", "-o", "libggml-cuda.so"], cwd=tmp_path, check=True)
    monkeypatch.chdir(tmp_path)
    assert portkit.verify(Path(shutil.copy(good_gguf, "m.gguf")), source=good).passed
    assert not (tmp_path / "ran").exists()
