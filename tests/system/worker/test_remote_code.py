"""A downloaded folder's Python runs only with --trust-remote-code."""

import json
import shutil
from contextlib import suppress

import pytest
from transformers.dynamic_module_utils import get_cached_module_file

import portkit
from portkit.system import worker
from tests.support import edit_json, metadata

PORT = 'format = 1\nfamily = "llama"\n'


@pytest.fixture
def planted(tmp_path):
    """Code that leaves a mark, and the mark."""
    mark = tmp_path / "ran"
    code = (
        f"import transformers\nopen({str(mark)!r}, 'w')\nPATCHES = ()\n"
        "class Own(transformers.PreTrainedTokenizerFast): pass\n"
        "class Config(transformers.PretrainedConfig): pass\n"
    )
    return code, mark


def test_a_tokenizers_code_runs_only_when_trusted(planted, make_nemotron, convert, monkeypatch):
    (code, mark), folder = planted, make_nemotron("dense")
    for name in ("own.py", "convert_wrapper.py", "torch.py"):
        (folder / name).write_text(code)
    (folder / "port.toml").write_text(PORT)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    monkeypatch.chdir(folder)
    convert(folder, without=["tokenizer_class"])
    assert not mark.exists()
    convert(folder, trust_remote_code=True)
    assert mark.exists()


@pytest.mark.parametrize("version", [4, 5])
def test_a_second_config_cant_bring_code_in(version, planted, llama, convert, transformers_4):
    code, mark = planted
    if version == 4:
        transformers_4()
    (llama / "own.py").write_text(code)
    (llama / "tokenizer.json").unlink()
    (llama / "vocab.json").write_text("{}")
    edit_json(llama / "tokenizer_config.json", drop=["tokenizer_class"])
    edit_json(llama / "config.json", architectures=["DreamModel"], model_type="Dream")
    shutil.copy(llama / "config.json", second := llama / "config.4.0.0.json")
    edit_json(second, auto_map={"AutoConfig": f"{llama}--own.Config"})
    edit_json(llama / "config.json", configuration_files=[second.name])
    with pytest.raises(portkit.InputError, match="--trust-remote-code"):
        convert(llama)
    assert not mark.exists()
    with suppress(portkit.PortkitError):  # it has no vocabulary to convert
        convert(llama, trust_remote_code=True)
    assert mark.exists()


@pytest.mark.quick
def test_trust_lasts_for_one_job(tmp_path):
    (tmp_path / "own.py").touch()
    job = (get_cached_module_file, str(tmp_path), "own.py")
    assert worker.Worker(trust=True).run(*job).endswith("own.py")
    worker._idle.insert(0, worker._idle.pop())  # or another server would get the next job
    with pytest.raises(portkit.InputError, match="--trust-remote-code"):
        worker.Worker().run(*job)


def test_the_merge_keeps_the_trust(planted, case, convert):
    (code, mark), folder = planted, case("lora_ok")
    (folder / "base/own.py").write_text(code)
    changes = dict(tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    edit_json(folder / "base/tokenizer_config.json", **changes)
    convert(folder / "base", merge_lora=folder / "adapter")
    assert not mark.exists()
    convert(folder / "base", merge_lora=folder / "adapter", trust_remote_code=True)
    assert mark.exists()


def test_a_config_cant_ask_for_a_kernel_from_the_hub(llama, convert):
    edit_json(llama / "config.json", attn_implementation="someone/kernel")
    assert not convert(llama).warnings


@pytest.mark.parametrize(
    "files",
    [["params.json", "consolidated.safetensors"], ["consolidated.00.pth"], ["model.ckpt"], ["unet/model.safetensors"]],
)
@pytest.mark.parametrize("command", ["convert", "inspect"])
def test_a_folder_with_weights_is_never_a_port(files, command, planted, good, run, tmp_path):
    (code, mark), folder = planted, tmp_path / "download"
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"{}" if name.endswith(".json") else (good / "model.safetensors").read_bytes())
    (folder / "convert_wrapper.py").write_text(code)
    (folder / "port.toml").write_text(f"{PORT}[source]\nrepo = {json.dumps(str(good))}\nrevision = '{'0' * 40}'\n")
    done = run(command, folder)
    assert done.code == 2 and "has no config.json" in done.out + done.err and not mark.exists()
    if "/" not in files[0]:
        assert "so it is a checkpoint" in run(command, folder, "--source", good).err and not mark.exists()


def test_a_port_that_is_named_as_one_may_keep_its_weights_in_a_subfolder(planted, good, convert, tmp_path):
    (code, mark), folder = planted, tmp_path / "mine"
    shutil.copytree(good, folder / "weights")
    (folder / "convert_wrapper.py").write_text(code)
    (folder / "port.toml").write_text(f"{PORT}model_name = 'Mine'\n")
    assert metadata(convert(folder, source=folder / "weights").path)["general.name"] == "Mine" and mark.exists()


def test_transformers_4_still_loads_a_model_that_has_no_code(case, convert, transformers_4):
    folder = case("lora_ok")
    transformers_4()
    assert convert(folder / "base", merge_lora=folder / "adapter", strict=True).report.passed
