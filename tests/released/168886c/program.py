"""A user's program, written from the docs of the release 168886c. It prints what it saw: `python program.py FOLDER`."""

import json
import subprocess
import sys
from pathlib import Path

import portkit

HERE, OUT = Path(__file__).parent, Path(sys.argv[1])
MODEL, PORT = HERE.parent / "model", HERE / "port"


def keys(value, path=""):
    """Each key of a JSON document by its path."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if not isinstance(value, dict):
        return set()
    return {found for key, item in value.items() for found in (f"{path}/{key}", *keys(item, f"{path}/{key}"))}


def command(*words):
    done = subprocess.run([sys.executable, "-m", "portkit", *map(str, words), "--json"], capture_output=True)
    return sorted(keys(json.loads(done.stdout)))


imatrix = portkit.imatrix(MODEL, outfile=OUT / "m.imatrix")
mixed = portkit.convert(
    MODEL,
    outtype="q4_0",
    outfile=OUT / "mixed.gguf",
    tensor_types=["ffn_down=q8_0"],
    token_embedding_type="f16",
    skip_checks=["head"],
    mmproj=False,
    strict=True,
)
(released,) = portkit.release(MODEL, outdir=OUT / "release", types="q8_0,q4_0", imatrix=imatrix.path, base_model="a/b")
plain = OUT / "release" / released.record.files[0].outputs[0].file
difference = portkit.diff(mixed.path, plain)
values = {
    "imatrix": [imatrix.path.name, imatrix.tokens, imatrix.unreached],
    "mixed": [mixed.sha256, mixed.projector, mixed.usage.kind, mixed.usage.prompts, mixed.report.complete],
    "checks": {name: check.result for name, check in mixed.manifest.checks.items()},
    "release": [released.failed, sorted(released.made), [each.type for each in released.record.files]],
    "files": sorted(path.name for path in released.folder.iterdir()),
    "q8_0": released.record.files[0].outputs[0].sha256,
    "diff": [difference.same, sorted(change.name for change in difference.tensors)],
    "architectures": [each.verdict for each in portkit.architectures() if each.name == "LlamaForCausalLM"],
    "torch": "torch" in sys.modules,
}
documents = {
    "convert": command("convert", MODEL, "--outfile", OUT / "c.gguf", "--outtype", "q4_0", "--verify"),
    "inspect": command("inspect", MODEL, "--prove", "--device", "ET"),
    "verify": command("verify", plain, "--source", MODEL),
    "diff": command("diff", mixed.path, plain),
    "imatrix": command("imatrix", MODEL, "--outfile", OUT / "c.imatrix"),
    "release": command("release", MODEL, "--outdir", OUT / "again", "--types", "q8_0"),
    "reproduce": command("reproduce", PORT, "--source", MODEL),
    "architectures": command("architectures", "llama"),
}
print(json.dumps({"values": values, "keys": documents}, indent=1))
