"""Those that run an image compile libmtmd, and so are in the sweep."""

import json
import shutil

import pytest
import torch

import portkit
from portkit.inference.programs import find_projector
from tests.inputs import kinds, reported
from tests.support import edit_json, edit_weights, failed, metadata, published, read_gguf, tensor, tensor_bytes

sweep = pytest.mark.sweep


@pytest.fixture
def gemma(tmp_path):
    kinds.gemma3_vision(folder := tmp_path / "model")
    return kinds.with_processor(folder, size=dict(height=56, width=56))


def test_a_plain_conversion_writes_the_projector_too(gemma, run, convert, tmp_path):
    done = run(
        "convert", gemma, "--outtype", "q8_0", "-o", f"{tmp_path}/both/", "--skip-check", "miniature", "--no-verify"
    )
    names = sorted(path.name for path in tmp_path.glob("both/*.gguf"))
    assert names == ["mmproj-model-F16.gguf", "model-Q8_0.gguf"]
    assert f"portkit run {tmp_path}/both/{names[1]}" in done.out
    assert find_projector(tmp_path / "both" / names[1]).name == names[0]
    assert convert(gemma, mmproj=False).projector is None
    alone = convert(gemma, upstream_args=["--mmproj"], outtype="f16").path
    assert alone.read_bytes() == (tmp_path / "both" / names[0]).read_bytes()
    assert metadata(alone)["clip.vision.projector.scale_factor"] == 2  # 4 patches a side, and 2 tokens
    kinds.gemma3_vision(old := tmp_path / "old", published_names=True)
    usual = convert(kinds.with_processor(old), upstream_args=["--mmproj"], outtype="f16").path
    assert tensor_bytes(usual) == tensor_bytes(alone)
    assert json.loads(run("inspect", gemma, "--json").out)["kind"] == "text generation, with vision"


def test_without_its_processor_the_tower_is_left_out_only_on_request(gemma, convert):
    (gemma / "processor_config.json").unlink()
    with pytest.raises(portkit.InputError, match=r"vision tower.*processor.*--no-mmproj"):
        convert(gemma)
    assert convert(gemma, mmproj=False).projector is None
    with pytest.raises(portkit.InputError, match="processor wasn't saved"):
        convert(gemma, upstream_args=["--mmproj"])


def test_if_either_file_fails_neither_is_published(gemma, convert, tmp_path):
    healthy = (weights := gemma / "model.safetensors").read_bytes()
    for part in ("post_layernorm.weight", "model.norm.weight"):
        weights.write_bytes(healthy)
        edit_weights(weights, lambda all, part=part: [v.fill_(torch.nan) for k, v in all.items() if k.endswith(part)])
        with pytest.raises(portkit.InputError, match="NaN"):
            convert(gemma)
        assert not list(tmp_path.glob("out/*"))


@sweep
def test_the_published_smolvlm_is_proven_with_its_projector(convert):
    report = convert(published("HuggingFaceTB/SmolVLM-256M-Instruct"), outtype="q8_0", strict=True).report
    assert report["image"].figures["relative_error"] < 0.01 and report["projector"].status == "passed"


@sweep
def test_swapped_heads_and_a_wrong_setting_fail(gemma, convert, tmp_path):
    result = convert(gemma, strict=True)
    reader = read_gguf(spoilt := shutil.copy(result.projector.path, tmp_path / "mmproj.gguf"), "r+")
    rows = tensor(reader, "v.blk.1.attn_q.weight")
    rows[:] = rows.reshape(2, 16, 32)[::-1].reshape(32, 32).copy()
    reader.data.flush()
    report = portkit.verify(result.path, source=gemma, mmproj=spoilt)
    assert failed(report) == {"projector", "image"} and report["image"].figures["first_layer"] == 1
    edit_json(
        gemma / "config.json",
        vision_config=json.loads((gemma / "config.json").read_text())["vision_config"] | {"hidden_act": "relu"},
    )
    assert failed(portkit.verify(result.path, source=gemma, mmproj=result.projector.path)) == {"image"}


@sweep
def test_a_merged_adapter_changes_the_tower(convert, tmp_path):
    model = kinds.gemma3_vision(base := tmp_path / "base")
    plain = convert(kinds.with_processor(base)).projector
    reported.trained_lora(model, target_modules=["q_proj", "fc1"]).save_pretrained(adapter := tmp_path / "adapter")
    merged = convert(base, merge_lora=adapter, strict=True)
    assert failed(portkit.verify(merged.path, source=base, adapter=adapter, mmproj=plain.path)) == {
        "projector",
        "image",
    }


@sweep
def test_a_tower_that_takes_patches(convert, tmp_path):
    assert convert(kinds.qwen_vision(tmp_path / "model"), strict=True).report["image"].status == "passed"


@sweep
def test_a_port_locks_its_projector(gemma, hub, run, tmp_path):
    hub.add_folder("org/gemma", gemma)
    for words in (("new", port := tmp_path / "port", "--source", "org/gemma"), ("lock", port), ("reproduce", port)):
        assert (done := run(*words)).code == 0, done.err
    assert "image" in done.out
    edit_weights(gemma / "model.safetensors", lambda all: [v.neg_() for k, v in all.items() if "fc2.weight" in k])
    assert (done := run("reproduce", port, "--source", gemma)).code and "projector's sha256" in done.out + done.err
