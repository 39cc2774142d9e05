"""Runs the installed portkit from a folder with spaces and accents, and prints each output's hash and manifest.

It needs nothing but portkit, so it runs on any system. `--compile` adds a quantized and verified file, which needs a
C++ compiler, and has to have its locked hash.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from portkit.system.files import remove_tree, roomy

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


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(RELEASED, Path(scratch, "mes modèles 模型"))
        model, out = folder / "model", folder / "sortie é"
        assert "模型" in portkit("inspect", model)
        found = written("convert", model, "--outtype", "f32", "-o", out / ("long" * 40) / ("path" * 40) / "m.gguf")
        if "--compile" in sys.argv:
            found |= written("convert", folder / "port", "--source", model, "--verify", "-o", out / "port.gguf")
            assert found["port.gguf"] == json.loads((folder / "port/port.lock").read_bytes())["output"]["sha256"]
        found |= written("convert-lora", folder / "adapter", "--base", model, "-o", out / "lora.gguf")
        config = json.loads((model / "config.json").read_bytes())
        (model / "config.json").write_bytes(json.dumps(config | {"_name_or_path": r"C:\Users\me\model"}).encode())
        merge = ["--merge-lora", folder / "adapter", "--model-name", "modèle", "-o", out / "merged.gguf"]
        found |= written("convert", model, "--outtype", "q8_0", *merge)
        found |= written("convert", model, "-o", out / "split.gguf", "--", "--split-max-tensors", "8")
        assert not list(out.glob(".*"))
        remove_tree(roomy(folder, always=True))
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
