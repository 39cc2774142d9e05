from pathlib import Path

import numpy as np
import pytest

import portkit
from tests.inputs import damaged
from tests.support import (
    cli,
    edit_json,
    gguf_py,
    imports_of,
    mean_kl,
    metadata,
    read_gguf,
    reference,
    slow,
    tensor_bytes,
)


def essence(path):
    return tensor_bytes(path), {key: value for key, value in metadata(path).items() if not key.startswith("general.")}


@pytest.fixture(scope="session")
def clean(good, tmp_path_factory):
    return portkit.convert(good, outtype="bf16", verify=False, outfile=tmp_path_factory.mktemp("clean") / "clean.gguf")


@pytest.mark.parametrize("verify", [False, slow(True)])
@pytest.mark.parametrize("name", damaged.CASES)
def test_gives_its_right_result(name, verify, good, clean, tmp_path):
    built, output = damaged.build(name, good, tmp_path / "model"), tmp_path / "out/model.gguf"
    right, word = built["right"], built["word"]
    if built["env"]:
        flag = "--verify" if verify else "--no-verify"
        done = cli("convert", built["model"], "--outtype", "bf16", "--outfile", output, flag, env=built["env"])
        assert done.returncode == 0 and clean.sha256 in done.stdout
        return
    try:
        result = portkit.convert(built["model"], outtype=built["outtype"], outfile=output, verify=verify)
    except portkit.InputError as error:
        assert right == "refuse" and word in str(error)
        assert not list(tmp_path.glob("out/*"))
        return
    assert right != "refuse"
    if right == "mention":
        assert word in " ".join(result.warnings)
    elif right == "convert":
        assert not result.warnings
        assert all(np.isfinite(gguf_py().dequantize(t.data, t.tensor_type)).all() for t in read_gguf(output).tensors)
    else:
        assert result.sha256 == clean.sha256 or (name.startswith("readme") and essence(output) == essence(clean.path))


@pytest.mark.parametrize("name", ["bom", "crlf", "utf16"])
def test_a_cards_licence_arrives_however_it_was_saved(name, llama, convert):
    (llama / "README.md").write_bytes(damaged.CARDS[name])
    assert metadata(convert(llama).path)["general.license"] == "mit"


@pytest.mark.parametrize(
    "name", ["stale_shards", "stale_index", "consolidated_beside", "compiled_prefix", "gptq_int4", "bnb_int8"]
)
def test_reported_folders_convert_to_the_right_model(name, case, convert):
    folder = case(name)
    healthy = folder / "reference" if (folder / "reference").exists() else folder / "model"
    assert mean_kl(convert(folder / "model").path, reference(healthy)) <= 1e-4


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama_gelu", "hidden_act"),
        ("peft_unmerged", "merge_and_unload"),
        ("untied_head_missing", "lm_head.weight is missing"),
        ("gemma2_untied_head", "trained output head"),
        ("f16_overflow", r"layers\.0\.mlp\.down_proj.*bf16"),
        ("adapter_beside_weights", "--merge-lora"),
    ],
)
def test_reported_folders_are_refused(name, words, case, convert):
    with pytest.raises(portkit.InputError, match=words):
        convert(case(name) / "model", outtype="f16")


def test_a_check_can_be_overridden(case, convert):
    result = convert(case("llama_gelu") / "model", skip_checks=["settings"])
    assert "hidden_act" in result.warnings[0] and "settings" in result.manifest.skipped_checks


@pytest.mark.quick
def test_a_mismatch_names_the_tensor_both_shapes_and_the_key(good, tmp_path, convert):
    with pytest.raises(
        portkit.InputError, match=r"down_proj.weight has the shape \[64, 128\].*\[64, 256\] \(intermediate_size = 256\)"
    ):
        convert(damaged.build("wrong_intermediate_size", good, tmp_path / "model")["model"])


@pytest.mark.parametrize("key", ["vocab_size", "num_hidden_layers"])
def test_an_absurd_count_is_refused_before_upstream_builds_a_list_of_it(key, llama, tmp_path):
    edit_json(llama / "config.json", **{key: 10**10})
    done, imported = imports_of("convert", llama, "--outfile", tmp_path / "out.gguf")
    assert done.returncode == 2 and f"{key} is 10000000000" in done.stderr and "torch" not in imported


@pytest.mark.quick
def test_an_unknown_architecture_gets_the_classes_that_fit(llama, convert):
    damaged.edit_json(llama / "config.json", architectures=["LamaForCausalLM"])
    with pytest.raises(portkit.InputError, match="best first: LlamaForCausalLM"):
        convert(llama)


@pytest.mark.quick
def test_two_sets_of_shards_are_ambiguous(llama, convert):
    damaged.write_shards(llama, damaged.load(llama / damaged.WEIGHTS), 2, index=False)
    damaged.shard(llama, 3, index=False)
    with pytest.raises(portkit.InputError, match=r"of-00002.*of-00003"):
        convert(llama)


@pytest.mark.parametrize("name", ["truncated_shard", "missing_shard", "lfs_pointer", "dangling", "empty"])
def test_a_broken_download_is_refused_before_torch_loads(name, good, tmp_path):
    folder = Path(damaged.build(name if name in damaged.CASES else "missing_shard", good, tmp_path / "model")["model"])
    if name == "dangling":
        (folder / damaged.SHARD2).symlink_to("gone")
    elif name == "empty":
        (folder / damaged.SHARD2).touch()
    done, imported = imports_of("convert", folder, "--outfile", tmp_path / "out.gguf")
    assert done.returncode == 2 and ".safetensors" in done.stderr and "Traceback" not in done.stderr
    assert "portkit" in imported and "torch" not in imported
