"""Helpers for tests. The right answers here come from transformers, peft and tokenizers, through none of our code."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from portkit.events import SILENT
from portkit.runtime.binaries import open_runtime
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

ROOT = Path(__file__).parents[1]
CORPUS = ROOT / "src/portkit/verification/corpus.txt"
BEFORE_LORA_RENAME = "4df29be4f4c3673f428170fda944a5b19f743bb8"
BEFORE_NVFP4_FIX = "49bfddeca18e62fa3d39114a23e9fcbdf8a22388"
PYTHIA, GPT2, SMOL = "EleutherAI/pythia-70m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA_410M = "EleutherAI/pythia-410m"
REVISIONS = {
    PYTHIA_410M: "9879c9b5f8bea9051dcb0e68dff21493d67e9d4f",
    PYTHIA: "a39f36b100fe8a5377810d56c3f4789b9c53ac42",
    GPT2: "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    SMOL: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "714eb0fa89d2f80546fda750413ed43d93601a13",
    "google/flan-t5-small": "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
    "google-bert/bert-base-cased": "cd5ef92a9fb2f889e972770a36d4ed042daf221e",
    "google-t5/t5-small": "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}


@cache
def published(repo):
    patterns = ["*.json", "*.txt", "README.md", "model.safetensors", "spiece.model"]
    others = ["[!0-9]*/*"]  # sentence-transformers numbers its modules' folders
    return Path(snapshot_download(repo, revision=REVISIONS[repo], allow_patterns=patterns, ignore_patterns=others))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def tool(name):
    return open_runtime(None, SILENT).program(name)


@cache
def gguf_py():
    """The pinned gguf-py, which knows tensor types that the installed one doesn't."""
    installed = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "gguf"}
    sys.path.insert(0, str(ensure_tree(pin()) / "gguf-py"))
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return __import__("gguf")
    finally:
        sys.dont_write_bytecode = writes
        sys.path.pop(0)
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        sys.modules.update(installed)


def read_gguf(path, mode="r"):
    return gguf_py().GGUFReader(path, mode)


def metadata(path):
    return {key: field.contents() for key, field in read_gguf(path).fields.items() if not key.startswith("GGUF.")}


def tensor_bytes(path):
    return {t.name: (t.tensor_type.name, list(t.shape), t.data.tobytes()) for t in read_gguf(path).tensors}


def edit_json(path, drop=(), **changes):
    document = json.loads(path.read_text("utf-8")) | changes
    path.write_text(json.dumps({key: value for key, value in document.items() if key not in drop}), "utf-8")


def edit_weights(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = edit(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, path, {"format": "pt"})


def cli(*arguments, env=None, cwd=None):
    command = [sys.executable, "-m", "portkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd, timeout=900)


def imports_of(*arguments):
    """Runs the command. Returns its result, and the top-level modules that it or its workers imported."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "imports")
        hook = f"sys.addaudithook(lambda e, a: e == 'import' and print(a[0], file=open({str(log)!r}, 'a')))"
        guard = "import offline_guard" if "OFFLINE_GUARD_LOG" in os.environ else ""  # this file hides the guard's own
        Path(folder, "sitecustomize.py").write_text(f"import sys\n{hook}\n{guard}\n")
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        done = cli(*arguments, env={"PYTHONPATH": path})
        return done, {name.partition(".")[0] for name in log.read_text().split()}


def raw_upstream(folder, output, outtype):
    script = ensure_tree(pin()) / "convert_hf_to_gguf.py"
    command = [sys.executable, "-B", script, folder, "--outtype", outtype, "--outfile", output]
    return subprocess.run(command, capture_output=True, text=True)


def reference(folder, adapter=None, **config):
    import peft
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **config)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


class DoesNotRun(Exception):
    pass


def mean_kl(gguf, model, *, lora=None, bos=None, expand=False):
    """Of llama.cpp running the file, from `model`, over 126 positions."""
    with tempfile.TemporaryDirectory() as folder:
        if expand:
            command = [tool("llama-quantize"), "--allow-requantize", gguf, gguf := Path(folder, "f32.gguf"), "F32", "1"]
            if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
                raise DoesNotRun(done.stderr[-2000:])
        dump = Path(folder, "dump")
        command = [
            tool("llama-perplexity"),
            "-m",
            gguf,
            "-f",
            CORPUS,
            "-c",
            "128",
            "-b",
            "128",
            "--chunks",
            "2",
            "-t",
            "1",
        ]
        command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--kl-divergence-base", dump, "-lv", "4", "--no-warmup"]
        done = subprocess.run(
            command + (["--lora", lora] if lora else []), capture_output=True, text=True, errors="replace"
        )
        if done.returncode or not dump.exists():
            raise DoesNotRun(done.stderr[-2000:])
        raw = dump.read_bytes()
    width = int(np.frombuffer(raw, np.int32, 1, 12)[0])
    ids = torch.tensor(np.frombuffer(raw, np.int32, 256, 20).reshape(2, 128), dtype=torch.long)
    rows = np.frombuffer(raw, np.uint16, offset=20 + 1024).reshape(2, 63, -1)
    scale = rows[..., :2].copy().view(np.float32)
    theirs = torch.tensor(rows[..., 4 : 4 + width] * scale, dtype=torch.float64).log_softmax(-1)
    if bos is not None:
        ids[:, 0] = bos
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False).logits[:, 64:-1, :width].double()
    ours = (logits - logits.amax(-1, keepdim=True)).clamp(min=-16).log_softmax(-1)
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def runtime_tokens(gguf, text, *flags):
    command = [tool("llama-tokenize"), "-m", gguf, "--stdin", "--ids", "--no-escape", *flags]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def runtime_stops(gguf):
    """Standard input stays open until the log is read, since llama.cpp loses what it hasn't printed at exit."""
    command = [tool("llama-tokenize"), "-m", gguf, "--stdin", "-v"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        lines = list(takewhile(lambda line: b"max token length" not in line, process.stderr))
        process.kill()
    return {int(line.split(b"=")[1].split()[0]) for line in lines if b"EOG token  " in line}


def source_tokens(folder, text, special=False):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=special).ids


def failed(report):
    return {check.name for check in report.checks if check.status == "failed"}


def tensor(reader, name):
    return next(each.data for each in reader.tensors if each.name == name)


def setting(key, value):
    return lambda reader: reader.fields[key].parts[-1].fill(value)


def with_texts(gguf, output, texts):
    """Copy a GGUF with gguf-py, with some keys set to texts, or removed for None."""
    library, reader = gguf_py(), read_gguf(gguf)
    writer = library.GGUFWriter(output, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key not in texts and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, text in texts.items():
        if text is not None:
            writer.add_string(key, text)
    for each in reader.tensors:
        writer.add_tensor(each.name, each.data, raw_dtype=each.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def quantize(gguf, output, outtype, *flags):
    subprocess.run([tool("llama-quantize"), *flags, gguf, output, outtype, "1"], check=True, capture_output=True)
    return output


def write_imatrix(path, gguf, seed=0, text="text"):
    """Importances that span five orders of magnitude, for every matrix. No token reached the first expert."""
    writer, chance = gguf_py().GGUFWriter(path, "imatrix"), np.random.default_rng(seed)
    writer.add_array("imatrix.datasets", [text])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 128)
    for each in read_gguf(gguf).tensors:
        if len(each.shape) in (2, 3):
            experts = int(each.shape[2]) if len(each.shape) == 3 else 1
            writer.add_tensor(f"{each.name}.in_sum2", chance.lognormal(0, 2, (experts, each.shape[0])).astype("f4"))
            writer.add_tensor(f"{each.name}.counts", np.arange(experts, dtype="f4")[:, None] + (experts == 1))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path
