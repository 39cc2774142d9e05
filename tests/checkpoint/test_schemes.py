"""Each scheme, against the library that defines it, on a checkpoint that this library wrote."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import portkit
from portkit.checkpoint import tensors
from portkit.checkpoint.quantization import decoded
from portkit.checkpoint.quantization_options import unknown_options
from portkit.checkpoint.read import read_settings, with_weights
from portkit.checkpoint.source import open_source
from portkit.checks import Findings
from tests.inputs import formats, quantizers, reported
from tests.support import (
    ROOT,
    edit_json,
    edit_weights,
    failed,
    gguf_py,
    mean_kl,
    read_gguf,
    reference,
    slow,
    tensor_bytes,
    tool,
)

USUAL = ["nf4-double-bf16", "bnb-int8", "awq-gemm", "ct-w4-channel-asymmetric", "ct-w8-channel-static", "mlx-4"]
USUAL += ["gpt-oss", "bitnet-online"]
OTHERS = [name for name in quantizers.CASES if name not in quantizers.BY_TRANSFORMERS]
ALWAYS = [*formats.DECODED, "mlx-adapter", "mlx-mxfp4", "mlx-qwen3_5_moe"]


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Read them only."""
    folder, groups = tmp_path_factory.mktemp("formats"), ("formats", "quantizers", "sentence-transformers")

    def get(name):
        if name in quantizers.BY_TRANSFORMERS and not (folder / name).exists():
            torch.manual_seed(0)
            quantizers.CASES[name](folder / name)
        elif not (folder / name).exists():
            script, together = (quantizers, OTHERS) if name in OTHERS else (formats, ALWAYS)
            paths = [str(ROOT / ".venv" / group) for group in groups[: 3 if name in OTHERS else 1]]
            command = [sys.executable, "-m", script.__name__, folder, *(together if name in together else [name])]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join([*paths, str(ROOT)])}
            done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)
            assert not done.returncode, done.stderr[-2000:]
        return folder / name

    return get


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda name: shutil.copytree(written(name) / "model", tmp_path / name)


def floats(folder):
    return decoded(with_weights(read_settings(open_source(folder), Findings()), Findings())).tensors


def mlx_model(folder):
    """It answers with the logits that mlx-lm gave."""
    saved = np.load(folder / "logits.npz")

    def run(input_ids, **_):
        assert np.array_equal(input_ids, saved["ids"])
        return SimpleNamespace(logits=torch.tensor(saved["logits"]))

    return run


@pytest.mark.sweep
def test_every_decoder_gives_the_librarys_values_for_any_range(written):
    for name in (*formats.DECODED, *quantizers.CASES):
        ours, theirs = floats(written(name) / "model"), load_file(written(name) / "reference/model.safetensors")
        assert ours.keys() == theirs.keys() and any(info.recipe for info in ours.values()), name
        # AutoRound's reference is its weights from before it rounded their scales to float16.
        tolerance = dict(rtol=1e-3 if name.startswith("auto-round") else 1e-6, atol=1e-7)
        for key, info in ours.items():
            torch.testing.assert_close(tensors.load(info).float(), theirs[key], msg=name, **tolerance)
        info = next(info for key, info in ours.items() if "down_proj" in key and info.recipe)
        for start, stop in np.sort(np.random.default_rng(0).choice(info.count, (8, 2), replace=False)).tolist():
            assert torch.equal(tensors.load(info, start, stop), tensors.load(info).flatten()[start:stop]), name


@pytest.mark.parametrize("name", [name if name in USUAL else slow(name) for name in formats.DECODED | quantizers.CASES])
def test_converts_and_is_proven(name, written, convert):
    result, right = convert(written(name) / "model", verify=True), reference(written(name) / "reference")
    assert result.report.complete and mean_kl(result.path, right, expand=name in ("gpt-oss", "modelopt-NVFP4")) <= 1e-4


@pytest.mark.parametrize("on_experts", [True, slow(False)])
def test_a_lora_is_merged_into_gpt_oss_as_it_is_read(on_experts, written, convert, tmp_path, monkeypatch):
    folder, stacks = written("gpt-oss"), ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] * on_experts
    adapted = reported.trained_lora(
        reference(folder / "reference"), target_modules=["q_proj"], target_parameters=stacks
    )
    adapted.save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr("portkit.conversion.merge.merging", None)  # peft's merge would hold the whole model
    path = convert(folder / "model", merge_lora=tmp_path / "adapter", verify=True).path
    assert mean_kl(path, adapted.eval(), expand=not on_experts) <= 1e-4
    assert tensor_bytes(path)["blk.0.ffn_up_exps.weight"][0] == ("F32" if on_experts else "MXFP4")


@pytest.mark.parametrize("method", ["bitsandbytes", slow("awq"), slow("compressed-tensors"), slow("mxfp4")])
def test_a_quantization_config_that_outlived_its_weights_is_left_out(method, llama, good_gguf, convert):
    edit_json(llama / "config.json", quantization_config=dict(quant_method=method, ignore=["lm_head"]))
    assert convert(llama).path.read_bytes() == good_gguf.read_bytes()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["nf4", "awq-gemm", "ct-w4-group", "gptq-4", "auto-round", "gptqmodel-fp8-row", "modelopt-MXFP8", "gpt-oss"]
)
def test_every_method_refuses_a_key_that_it_does_not_know_unless_it_is_off(name, copy_of):
    config = json.loads(((folder := copy_of(name)) / "config.json").read_text())["quantization_config"]
    for value, count in (("hadamard", 1), (None, 0)):
        edit_json(folder / "config.json", quantization_config=config | dict(rotation=value))
        problems = portkit.inspect(folder).problems
        assert len(problems) == count and all("rotation" in each for each in problems)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("config", "unknown"),
    [
        (dict(quant_method="gptq", pack_impl="cpu", dynamic={"+:.*up": {"hessian": {"chunk_size": 1}}}), 0),
        (dict(quant_method="awq", pack_method="reorder", export={"weight_format": "real_quantized"}), 0),
        (dict(quant_method="awq", pack_method="order"), 1),
        (dict(quant_method="auto-round", data_type="mx_fp", extra_config={"lm_head": {"data_type": "float"}}), 0),
        (dict(quant_method="auto-round", data_type="mx_int"), 1),  # stored like MXFP4, with other levels
        (dict(quant_method="auto-round", data_type="int", extra_config={"up": {"data_type": "mx_int"}}), 1),
    ],
)
def test_some_keys_are_followed_only_for_some_values(config, unknown):
    assert len(list(unknown_options(config))) == unknown


@pytest.mark.sweep
def test_gpt_oss_is_proven_closely_with_its_published_rope(copy_of, tmp_path):
    rope = tf.GptOssConfig().rope_parameters
    edit_json((folder := copy_of("gpt-oss")) / "config.json", rope_parameters=rope, max_position_embeddings=131072)
    result = portkit.convert(folder, outtype="f32", outfile=tmp_path / "a.gguf")
    assert rope["truncate"] is False and result.report["logits"].figures["max_kl"] < 1e-3
    assert any("truncate" in warning for warning in result.warnings)


def test_the_proof_of_a_quantized_source_can_fail(written, convert):
    other = convert(written("fp4") / "model").path
    assert {"tensors", "logits"} <= failed(portkit.verify(other, source=written("nf4") / "model"))


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe", *(slow(n) for n in (*formats.FAMILIES, "float-mixtral") if n != "qwen3_5_moe")]
)
@pytest.mark.sweep
def test_families_that_mlx_rearranges_match_mlx_lm(name, written, convert):
    result = convert((folder := written(f"mlx-{name}")) / "model", verify=True)
    assert not failed(result.report) and mean_kl(result.path, mlx_model(folder)) <= 1e-4


def test_a_family_that_mlx_changes_in_an_unknown_way_is_refused(copy_of, convert):
    config = json.loads(((folder := copy_of("mlx-qwen3_5_moe")) / "config.json").read_text())
    edit_json(folder / "config.json", text_config=config["text_config"] | {"model_type": "falcon_h1"})
    with pytest.raises(portkit.InputError, match=r"MLX lays .* falcon_h1"):
        convert(folder)


@pytest.mark.sweep
def test_an_mlx_adapter_matches_mlx_lm(written, convert, convert_lora):
    base, adapter = (folder := written("mlx-adapter")) / "model", folder / "adapter"
    plain, lora = convert(base).path, convert_lora(adapter).path
    assert mean_kl(plain, mlx_model(folder), lora=lora) <= 1e-4 < mean_kl(plain, mlx_model(folder))
    assert portkit.verify(plain, source=base, lora=lora, adapter=adapter).passed
    assert mean_kl(convert(base, merge_lora=adapter, verify=True).path, mlx_model(folder)) <= 1e-4


@pytest.mark.parametrize("options", [{}, slow({"use_dora": True})])
def test_a_qlora_is_merged_onto_the_decoded_base(options, written, convert, convert_lora, tmp_path):
    base = (folder := written("nf4-double-bf16")) / "model"
    (adapted := reported.trained_lora(reference(folder / "reference"), **options)).save_pretrained(tmp_path / "adapter")
    assert mean_kl(convert(base, merge_lora=tmp_path / "adapter", verify=True).path, adapted.eval()) <= 1e-4
    if not options:
        assert mean_kl(convert(base).path, adapted, lora=convert_lora(tmp_path / "adapter", base=base).path) <= 1e-4


def test_every_way_of_storing_and_writing_it_gives_the_same_tensors(copy_of, written, convert):
    folder = copy_of("nf4-stored-as-bf16")
    wanted = tensor_bytes(convert(written("nf4-stored-as-bf16") / "reference", outtype="q8_0").path)
    assert tensor_bytes(convert(folder, outtype="q8_0", upstream_args=["--no-lazy"]).path) == wanted
    stored = {f"_orig_mod.{name}": each for name, each in load_file(folder / "model.safetensors").items()}
    torch.save(stored, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert tensor_bytes(convert(folder, outtype="q8_0").path) == wanted


@pytest.mark.parametrize(
    ("name", "said"), [("nf4-double-bf16", "bitsandbytes NF4"), slow("ct-w4-group", "compressed-tensors int4")]
)
def test_inspect_knows_it_from_the_hubs_headers(name, said, written, hub):
    hub.add_folder("someone/quantized", written(name) / "model")
    found, plain = portkit.inspect("someone/quantized"), portkit.inspect(written(name) / "reference")
    assert (found.problems, found.quantization, found.parameters) == ((), said, plain.parameters)


ROTATED = {"config_groups": {"u": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}}}
UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "options", "stored", "words"),
    [
        ("mlx-mxfp4", {}, {}, "mode mxfp4"),
        ("awq-gemm", {"rotation": "hadamard"}, {}, 'rotation = "hadamard"'),
        ("awq-gemm", {"dynamic": {"+:.*up_proj": {"adapter": {"rank": 8}}}}, {}, "adapter = "),
        ("bitnet-online", {"use_rms_norm": True}, {}, "use_rms_norm"),
        ("bitnet-online", {"quant_method": "fp_quant"}, {}, "fp_quant"),
        ("bitnet-packed", {}, {f"{UP}.weight_scale": None}, "weight_scale"),
        ("bitnet-packed", {}, {f"{UP}.weight._scale": torch.ones(1)}, "quanto"),
        slow("gptq-reordered", {}, {f"{UP}.g_idx": None}, "desc_act"),
        slow("gptqmodel-fp8-row", {"weight_scale_semantics": "squared"}, {}, "weight_scale_semantics = squared"),
        slow("auto-round", {"packing_format": "auto_round:mlx"}, {}, "packing_format = auto_round:mlx"),
        ("awq-gemm", {"version": "gemv_fast"}, {}, "version = gemv_fast"),
        ("awq-gemm", {"quant_method": "hqq"}, {}, "hqq"),
        ("awq-gemm", {"quant_method": "tomorrow"}, {}, "tomorrow"),
        ("awq-gemm", {}, {"model.layers.0.mlp.act.scales": torch.ones(192)}, "act is an activation"),
        ("awq-gemm", {}, {f"{UP}.qzeros": None}, r"lacks .*up_proj\.qzeros"),
        ("nf4", {}, {f"{UP}.weight.absmax": torch.ones(3)}, "don't fit"),
        ("nf4", {}, {f"{UP}.weight.quant_state.bitsandbytes__nf4": None}, "quant_state"),
        ("bnb-int8", {}, {f"{UP}.weight_format": torch.tensor(2, dtype=torch.uint8)}, "weight_format"),
        ("bnb-int8", {}, {f"{UP}.SCB": None}, "SCB"),
        ("ct-w4-group", {"transform_config": ROTATED}, {}, "transform_config"),
        ("ct-w4-group", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ("ct-w4-group", {}, {f"{UP}.smooth": torch.ones(96)}, r"up_proj\.smooth"),
        ("ct-w8-channel-asymmetric-dynamic", {}, {f"{UP}.weight_zero_point": None}, "weight_zero_point"),
        ("ct-w8-channel-dynamic", {}, {f"{UP}.weight": torch.ones(160, 96)}, "save_compressed"),
    ],
)
def test_what_is_unknown_or_incomplete_is_refused_by_name(name, options, stored, words, copy_of, convert):
    config = json.loads(((folder := copy_of(name)) / "config.json").read_text())
    edit_json(folder / "config.json", quantization_config=config["quantization_config"] | options)
    if stored:
        edit_weights(folder / "model.safetensors", lambda ts: {k: t for k, t in (ts | stored).items() if t is not None})
    with pytest.raises(portkit.InputError, match=words):
        convert(folder)


@pytest.mark.parametrize(
    ("name", "outtype", "error"),
    [
        ("ct-w4-bf16", "q4_0", 0),
        ("mlx-4", "q4_1", 0),
        slow("ct-w4-bf16", "q4_1", 0),
        slow("awq-gemm", "q4_1", 1e-3),
        slow("ct-w4-channel", "q4_0", 1e-3),
    ],
)
def test_a_source_that_fits_the_type_keeps_its_values(name, outtype, error, written, convert):
    """`error` is for scales or offsets that a half doesn't hold."""
    folder, gguf = written(name), gguf_py()
    exact = {each.name: each.data for each in read_gguf(convert(folder / "reference").path).tensors}

    def errors(path):
        matrices = [each for each in read_gguf(path).tensors if each.name.startswith("blk") and len(each.shape) == 2]
        found = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in matrices}
        return max(abs(found[key] - exact[key]).max() / abs(exact[key]).max() for key in found)

    result = convert(folder / "model", outtype=outtype, verify=True)
    assert errors(result.path) <= error and result.manifest.quantizer.kept_levels
    assert errors(convert(folder / "model", outtype=outtype, runtime=tool("llama-quantize").parent).path) > 0.01
