"""Runs the installed portkit from a folder with spaces and accents, and prints each output's hash and manifest.

It needs nothing but portkit, so it runs on any system. `--compile` makes a quantized and verified file, which needs a
C++ compiler or the platform wheel, and has to have its locked hash.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from portkit.system.files import long_path, remove_tree

RELEASED = Path(__file__).parents[1] / "released"


def portkit(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "portkit", *map(str, arguments)], capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def written(*arguments):
    result = json.loads(portkit(arguments[0], "--json", *arguments[1:]))
    files = [Path(each) for each in (*result["files"], result["manifest_path"])]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def converted(folder):
    model, out = folder / "model", folder / "sortie é"
    assert "模型" in portkit("inspect", model)
    found = written(
        "convert", model, "--no-verify", "--outtype", "f32", "-o", out / ("long" * 40) / ("path" * 40) / "m.gguf"
    )
    found |= written("convert-lora", folder / "adapter", "--base", model, "--no-verify", "-o", out / "lora.gguf")
    config = json.loads((model / "config.json").read_bytes()) | {"_name_or_path": r"C:\Users\me\secret"}
    (model / "config.json").write_bytes(json.dumps(config).encode())
    merge = ["--merge-lora", folder / "adapter", "--model-name", "modèle", "-o", out / "merged.gguf"]
    found |= written("convert", model, "--outtype", "q8_0", "--no-verify", *merge, "--", "--split-max-tensors", "8")
    assert not list(out.glob(".*")) and not any(b"secret" in path.read_bytes().lower() for path in out.glob("*.gguf"))
    return found


def proven(folder):
    found = written("convert", folder / "port", "--source", folder / "model", "-o", folder / "port.gguf")
    assert found["port.gguf"] == json.loads((folder / "port/port.lock").read_bytes())["output"]["sha256"]
    return found


if __name__ == "__main__":
    scratch = Path(tempfile.mkdtemp())
    try:
        copy = shutil.copytree(RELEASED, scratch / "mes modèles 模型")
        print(json.dumps(proven(copy) if "--compile" in sys.argv else converted(copy), indent=1))
    finally:
        remove_tree(long_path(scratch, always=True))
