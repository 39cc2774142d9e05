"""Turns a copy of a healthy tiny Llama into folders that a user could bring by accident.

What is right for a case:
    same     the same tensors, hyper-parameters and tokenizer as the healthy folder gives
    refuse   an error that contains `word`, and no output
    mention  a warning that contains `word`
    convert  (only where the weights were changed on purpose) finite values and no warning
"""

from __future__ import annotations

import hashlib
import json
import math
import shutil
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD2 = "model-00002-of-00003.safetensors"
VICTIM = "model.layers.1.mlp.down_proj.weight"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 269060552\n"


@dataclass
class Case:
    make: Callable[[Path], str | None]  # edits the folder; returns the model path if it moved
    right: str
    word: str | None = None
    outtype: str = "bf16"
    env: dict[str, str] = field(default_factory=dict)


CASES: dict[str, Case] = {}


def case(right, word=None, *, name=None, **options):
    def register(make):
        CASES[name or make.__name__] = Case(make, right, word, **options)
        return make

    return register


# ---------------------------------------------------------------- helpers


def edit_json(path, drop=(), **changes):
    data = {**json.loads(path.read_bytes()), **changes}
    path.write_text(json.dumps({k: v for k, v in data.items() if k not in drop}, indent=2))


def config(d, key):
    return json.loads((d / CONFIG).read_bytes())[key]


def load(path):
    """A safetensors file as {name: (dtype, shape, bytes)}."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    return {
        name: (t["dtype"], t["shape"], raw[start + t["data_offsets"][0] : start + t["data_offsets"][1]])
        for name, t in sorted(header.items())
    }


def save(path, tensors):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(t[2] for t in tensors.values()))


def save_bin(path, tensors):
    import torch

    torch.save(
        {
            name: torch.frombuffer(bytearray(data), dtype=torch.bfloat16).reshape(shape)
            for name, (_, shape, data) in tensors.items()
        },
        path,
    )


def other_weights(tensors):
    """The weights of some other training run: same names and shapes, values moved along by one."""
    return {name: (dtype, shape, data[2:] + data[:2]) for name, (dtype, shape, data) in tensors.items()}


def write_shards(d, tensors, count, index):
    weight_map = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save(d / file, {name: t for name, t in tensors.items() if weight_map[name] == file})
    if index:
        (d / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def shard(d, count=3, index=True):
    write_shards(d, load(d / WEIGHTS), count, index)
    (d / WEIGHTS).unlink()


def drop_tensor(d, name):
    save(d / WEIGHTS, {k: t for k, t in load(d / WEIGHTS).items() if k != name})


def poke(d, values):
    """Overwrite the first values of VICTIM."""
    tensors = load(d / WEIGHTS)
    dtype, shape, data = tensors[VICTIM]
    assert dtype == "BF16", "GOOD_DIR must hold bf16 weights"
    head = b"".join(struct.pack("<f", v)[2:] for v in values)
    save(d / WEIGHTS, {**tensors, VICTIM: (dtype, shape, head + data[len(head) :])})


def overwrite_start(path, data):
    with path.open("r+b") as f:
        f.write(data)


def move_into(d, name):
    files = list(d.iterdir())
    (d / name).mkdir(parents=True)
    for file in files:
        file.rename(d / name / file.name)
    return str(d / name)


# ---------------------------------------------------------------- JSON as people save it

FORMS = {
    "bom": ("same", lambda text: text.encode("utf-8-sig")),
    "crlf": ("same", lambda text: text.replace("\n", "\r\n").encode()),
    "utf16": ("same", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "trailing_comma": ("refuse", lambda text: (text.rstrip()[:-1].rstrip() + ",\n}\n").encode()),
    "comment": ("refuse", lambda text: text.replace("{", "{\n  // edited by hand", 1).encode()),
}
JSON_FILES = {
    "config": (CONFIG, FORMS),
    "tokenizer_config": ("tokenizer_config.json", FORMS),
    "index": (INDEX, FORMS),
    "generation_config": ("generation_config.json", ("bom", "utf16", "trailing_comma")),
    "tokenizer": ("tokenizer.json", ("bom",)),
}


def resaved(file, encode):
    def make(d):
        if file == INDEX:
            shard(d)
        (d / file).write_bytes(encode((d / file).read_text(encoding="utf-8")))

    return make


for label, (file, forms) in JSON_FILES.items():
    for form in forms:
        right, encode = FORMS[form]
        case(right, file if right == "refuse" else None, name=f"{label}_{form}")(resaved(file, encode))


def retyped(key, change):
    return lambda d: edit_json(d / CONFIG, **{key: change(config(d, key))})


for key in ("num_hidden_layers", "max_position_embeddings", "rms_norm_eps", "rope_theta"):
    case("same", name=f"string_{key}")(retyped(key, str))
for key in ("num_hidden_layers", "hidden_size", "max_position_embeddings"):
    case("same", name=f"float_{key}")(retyped(key, float))


@case("same")
def infinity_in_unused_key(d):
    edit_json(d / CONFIG, time_step_limit=[0.0, math.inf])


@case("same")
def tagged_float_in_unused_key(d):
    edit_json(d / CONFIG, time_step_limit=[0.0, {"__float__": "Infinity"}])


@case("refuse", "rope_theta")
def infinity_rope_theta(d):
    edit_json(d / CONFIG, rope_theta=math.inf)


@case("same")
def infinity_model_max_length(d):
    edit_json(d / "tokenizer_config.json", model_max_length=math.inf)


@case("same")
def chat_template_jinja_beside_stale_one(d):
    """transformers prefers chat_template.jinja to the copy in tokenizer_config.json."""
    template = json.loads((d / "tokenizer_config.json").read_bytes())["chat_template"]
    edit_json(d / "tokenizer_config.json", chat_template="OLD {{ messages[0]['content'] }}")
    (d / "chat_template.jinja").write_bytes(template.encode())


# ---------------------------------------------------------------- model cards

CARDS = {
    "bom": "---\nlicense: mit\n---\n".encode("utf-8-sig"),
    "crlf": b"---\r\nlicense: mit\r\n---\r\n",
    "utf16": "---\nlicense: mit\n---\n".encode("utf-16"),
    "cp1252": "# Mod\xe8le\n".encode("cp1252"),
    "colon_in_value": b"---\nmodel_name: Tiny: the sequel\n---\n",
    "unclosed": b"---\nlicense: mit\n\n# Usage\nRun it like this: see below: ok\n",
    "rule_first": b"---\nJust some prose under a rule.\n---\n",
    "license_list": b"---\nlicense:\n- mit\n- apache-2.0\n---\n",
    "numeric_tag": b"---\ntags:\n- llama\n- 2024\n---\n",
    "numeric_version": b"---\nversion: 1.0\n---\n",
    "null_values": b"---\nlicense:\ntags:\nbase_model:\ndatasets:\n-\n---\n",
    "norwegian": b"---\nlanguage: [en, no]\n---\n",
}
for label, card in CARDS.items():
    case("same", name=f"readme_{label}")(lambda d, card=card: (d / "README.md").write_bytes(card) and None)


# ---------------------------------------------------------------- folders


@case("same")
def clean(d):
    pass


@case("same")
def folder_spaces_non_ascii(d):
    return move_into(d, "my mod\xe8le \u6a21\u578b (v2) [final]")


@case("same")
def trailing_slash(d):
    return f"{d}/"


@case("same", env={"LANG": "C", "LC_ALL": "C"})
def lang_c(d):
    return folder_spaces_non_ascii(d)


@case("same", env={"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
def lang_c_no_utf8_mode(d):
    return folder_spaces_non_ascii(d)


@case("same")
def hub_cache_symlinks(d):
    snapshot = Path(move_into(d, "snapshots/12fd25f77366fa6b3b4b768ec3050bf629380bac"))
    (d / "blobs").mkdir()
    for file in list(snapshot.iterdir()):
        blob = hashlib.sha256(file.name.encode()).hexdigest()
        file.rename(d / "blobs" / blob)
        file.symlink_to(f"../../blobs/{blob}")
    return str(snapshot)


@case("same")
def read_only(d):
    """Means nothing to root, unless it gives up CAP_DAC_OVERRIDE."""
    for file in d.iterdir():
        file.chmod(0o444)
    d.chmod(0o555)


# ---------------------------------------------------------------- which files hold the weights


@case("same")
def sharded(d):
    shard(d)


@case("same")
def shards_without_index(d):
    shard(d, index=False)


@case("same")
def bin_only(d):
    save_bin(d / "pytorch_model.bin", load(d / WEIGHTS))
    (d / WEIGHTS).unlink()


@case("same")
def bin_and_safetensors(d):
    save_bin(d / "pytorch_model.bin", other_weights(load(d / WEIGHTS)))


@case("refuse", "model-00001-of-00003.safetensors")
def bin_with_leftover_safetensors_index(d):
    """transformers refuses this too."""
    save_bin(d / "pytorch_model.bin", load(d / WEIGHTS))
    shard(d)
    for file in d.glob("*.safetensors"):
        file.unlink()


@case("same")
def stale_index(d):
    """Merged into one file; the index stayed. transformers prefers model.safetensors."""
    write_shards(d, load(d / WEIGHTS), 3, index=True)
    for file in d.glob("model-*"):
        file.unlink()


@case("same")
def backup_beside_weights(d):
    save(d / "model_old.safetensors", other_weights(load(d / WEIGHTS)))


@case("same")
def stray_training_files(d):
    tensors = other_weights(load(d / WEIGHTS))
    save(d / "consolidated.safetensors", tensors)
    save(d / "adapter_model.safetensors", {"base_model.model.lora_A.weight": tensors[VICTIM]})
    for name in ("optimizer.pt", "optimizer.bin", "training_args.bin"):
        (d / name).write_bytes(b"not weights")


@case("refuse", "weights.safetensors")
def weights_named_otherwise(d):
    (d / WEIGHTS).rename(d / "weights.safetensors")


@case("same")
def weights_named_otherwise_with_index(d):
    (d / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(load(d / WEIGHTS), "weights.safetensors")}))
    weights_named_otherwise(d)


@case("refuse", "adapter_model.safetensors")
def adapter_only(d):
    save(d / "adapter_model.safetensors", {"base_model.model.lora_A.weight": load(d / WEIGHTS)[VICTIM]})
    (d / WEIGHTS).unlink()


# ---------------------------------------------------------------- broken downloads


@case("refuse", SHARD2)
def truncated_shard(d):
    shard(d)
    (d / SHARD2).write_bytes((d / SHARD2).read_bytes()[:-1000])


@case("refuse", SHARD2)
def missing_shard(d):
    shard(d)
    (d / SHARD2).unlink()


@case("refuse", SHARD2)
def missing_shard_without_index(d):
    missing_shard(d)
    (d / INDEX).unlink()


@case("mention", VICTIM)
def preallocated_download(d):
    """Full length, but the end was never written: zeros from VICTIM on."""
    tensors = load(d / WEIGHTS)
    save(
        d / WEIGHTS,
        {
            name: (dtype, shape, bytes(len(data)) if name >= VICTIM else data)
            for name, (dtype, shape, data) in tensors.items()
        },
    )


@case("refuse", WEIGHTS)
def lfs_pointer(d):
    (d / WEIGHTS).write_text(LFS_POINTER)


@case("refuse", WEIGHTS)
def no_weights(d):
    (d / WEIGHTS).unlink()


@case("refuse", CONFIG)
def no_config(d):
    (d / CONFIG).unlink()


@case("refuse", "tokenizer.json")
def no_tokenizer(d):
    for name in ("tokenizer.json", "vocab.json", "merges.txt"):
        (d / name).unlink(missing_ok=True)


@case("refuse", WEIGHTS)
def absurd_header_length(d):
    overwrite_start(d / WEIGHTS, struct.pack("<Q", 2**62))


@case("refuse", VICTIM)
def absurd_shape(d):
    tensors = load(d / WEIGHTS)
    save(d / WEIGHTS, {**tensors, VICTIM: ("BF16", [2**20, 2**20], tensors[VICTIM][2])})


# ---------------------------------------------------------------- config against tensors


@case("refuse", "down_proj")
def missing_tensor(d):
    drop_tensor(d, VICTIM)


@case("mention", "v_head.summary.weight")
def extra_tensor(d):
    tensors = load(d / WEIGHTS)
    save(d / WEIGHTS, {**tensors, "v_head.summary.weight": tensors[VICTIM]})


for label, key, change in (
    ("more_layers", "num_hidden_layers", lambda n: n + 1),
    ("fewer_layers", "num_hidden_layers", lambda n: n - 1),
    ("wrong_hidden_size", "hidden_size", lambda n: n * 2),
    ("wrong_intermediate_size", "intermediate_size", lambda n: n * 2),
    ("wrong_heads", "num_attention_heads", lambda n: n * 2),
    ("wrong_kv_heads", "num_key_value_heads", lambda n: n * 2),
    ("larger_vocab", "vocab_size", lambda n: n + 64),
    ("smaller_vocab", "vocab_size", lambda n: n - 64),
):
    case("refuse", key, name=label)(retyped(key, change))


@case("mention", "<|new|>")
def token_added_without_resize(d):
    tokenizer = json.loads((d / "tokenizer.json").read_bytes())
    token = {**tokenizer["added_tokens"][0], "id": config(d, "vocab_size"), "content": "<|new|>"}
    edit_json(d / "tokenizer.json", added_tokens=[*tokenizer["added_tokens"], token])
    decoder = json.loads((d / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    edit_json(d / "tokenizer_config.json", added_tokens_decoder={**decoder, str(token.pop("id")): token})


@case("refuse", "hidden_act")
def unsupported_activation(d):
    edit_json(d / CONFIG, hidden_act="gelu")


@case("refuse", "yran")
def misspelt_rope_type(d):
    edit_json(d / CONFIG, rope_scaling={"rope_type": "yran", "factor": 4.0})


@case("refuse", "FooForCausalLM")
def unknown_architecture(d):
    edit_json(d / CONFIG, architectures=["FooForCausalLM"], model_type="foo")


@case("refuse", "architectures")
def no_architectures(d):
    edit_json(d / CONFIG, drop=["architectures"])


# ---------------------------------------------------------------- values (a q8_0 block is 32 of them)

for label, values, right, outtypes in (
    ("nan", [math.nan], "refuse", ("bf16", "f16", "q8_0")),
    ("inf", [math.inf], "refuse", ("bf16", "q8_0")),
    ("1e5", [1e5], "refuse", ("f16",)),  # f16 ends at 65504
    ("1e5", [1e5], "convert", ("bf16", "q8_0")),
    ("1e7", [1e7], "refuse", ("q8_0",)),  # q8_0's f16 scale ends at 127 * 65504
    ("zero_block", [0.0] * 32, "convert", ("q8_0",)),
    ("denormal_block", [1e-39, 0.0] * 16, "convert", ("q8_0",)),
    ("tiny_block", [1e-37, 0.0] * 16, "convert", ("q8_0",)),
):
    for outtype in outtypes:
        case(right, "down_proj" if right == "refuse" else None, name=f"{label}_{outtype}", outtype=outtype)(
            lambda d, values=values: poke(d, values)
        )


def build(name: str, good: Path, out: Path) -> dict:
    chosen = CASES[name]
    out.mkdir(parents=True)
    for file in good.iterdir():
        if file.is_file():
            shutil.copyfile(file, out / file.name)  # follows links, so GOOD_DIR is never written through
    return {
        "name": name,
        "model": chosen.make(out) or str(out),
        "right": chosen.right,
        "word": chosen.word,
        "outtype": chosen.outtype,
        "env": chosen.env,
    }
