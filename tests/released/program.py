"""A user's program, written against the released portkit. It prints what it saw: `python program.py FOLDER`."""

import json
import subprocess
import sys
from pathlib import Path

import portkit

HERE, OUT = Path(__file__).parent, Path(sys.argv[1])
MODEL, ADAPTER, PORT = HERE / "model", HERE / "adapter", HERE / "port"


class Listener(portkit.Reporter):
    def __init__(self):
        self.steps = []

    def step(self, text):
        self.steps.append(text)

    def progress(self, text, done, total, unit="bytes"):
        self.steps.append(text)


def keys(value, path=""):
    """Each key of a JSON document by its path."""
    if isinstance(value, list):
        return {
            key
            for item in value
            for key in keys(item, path + (item.get("name", "") if isinstance(item, dict) and "figure" in item else ""))
        }
    if not isinstance(value, dict):
        return set()
    return {found for key, item in value.items() for found in (f"{path}/{key}", *keys(item, f"{path}/{key}"))}


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "portkit", *map(str, words), "--json"], capture_output=True, check=True
    )
    return sorted(keys(json.loads(done.stdout)))


listener = Listener()
found = portkit.inspect(MODEL)
plain = portkit.convert(MODEL, outtype="f32", outfile=OUT / "m.gguf", model_name="Mine", verify=True, reporter=listener)
small = portkit.convert(PORT, source=MODEL, outfile=OUT, upstream_args=["--split-max-tensors", "6"])
lora = portkit.convert_lora(ADAPTER, base=MODEL, outfile=OUT / "lora.gguf")
merged = portkit.convert(MODEL, merge_lora=ADAPTER, outfile=OUT)
report = portkit.verify(plain.path, source=MODEL, lora=lora.path, adapter=ADAPTER)
try:
    portkit.convert(MODEL, outtype="q9")
except portkit.InputError as error:
    refusal = [isinstance(error, portkit.PortkitError), error.exit_code, error.detail]
values = {
    "inspect": [found.architecture, found.parameters, found.convertible, found.dtypes, list(found.files)],
    "plain": [plain.path.name, plain.sha256, plain.size, plain.patches, plain.manifest_path.name, bool(listener.steps)],
    "proof": [plain.report.passed, plain.report.complete, plain.report["logits"].figures["mean_kl"] < 1e-4],
    "small": [[(each.file, each.sha256) for each in small.manifest.outputs], small.patches, small.manifest.outtype],
    "lora": [lora.sha256, report.passed, report["adapter"].status, report.file_type],
    "merged": merged.path.name,
    "refusal": refusal,
}
documents = {
    "convert": command("convert", MODEL, "--outfile", OUT / "c.gguf"),
    "inspect": command("inspect", MODEL),
    "verify": command("verify", small.path, "--port", PORT),
    "reproduce": command("reproduce", PORT, "--source", MODEL),
    "list": command("list"),
    "patches": command("patches"),
    "status": command("upstream", "status"),
}
print(json.dumps({"values": values, "keys": documents}, indent=1))
