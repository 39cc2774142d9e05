"""The imatrix from the reference model, against llama-imatrix's."""

import subprocess

import numpy as np
import pytest
import torch
import transformers as tf

import portkit
from tests.fitting.conftest import StopsAt
from tests.inputs import families, reported
from tests.support import edit_json, edit_weights, read_gguf, slow, tool

SHORT = dict(max_position_embeddings=64)


def means(path):
    tensors = {each.name: each.data for each in read_gguf(path).tensors}
    sums = {name.removesuffix(".in_sum2"): data for name, data in tensors.items() if name.endswith(".in_sum2")}
    return {name: (data / tensors[f"{name}.counts"].reshape(-1, 1)).ravel() for name, data in sums.items()}


def measure(folder, text, tmp_path, **options):
    options = dict(outfile=tmp_path / "ours.gguf", skip_checks=["miniature"]) | options
    return portkit.imatrix(folder, calibration=text, **options)


def differences(ours, gguf, text, *flags):
    """Each tensor's relative difference from llama-imatrix, which is infinite if ours lacks it."""
    command = [tool("llama-imatrix"), "-m", gguf, "-f", text, "-o", (theirs := gguf.with_suffix(".imatrix.gguf"))]
    command += ["-t", "1", "--parse-special", "--process-output", "-ctk", "f32", "-ctv", "f32", "-fa", "off", *flags]
    length = str(read_gguf(ours.path).fields["imatrix.chunk_size"].contents())
    subprocess.run([*command, "-c", length, "-b", length], check=True, capture_output=True)
    ours, theirs = means(ours.path), means(theirs)
    return {
        name: np.nansum(abs(ours[name] - values)) / np.nansum(values) if name in ours else np.inf
        for name, values in theirs.items()
        if "gate_inp_shexp" not in name  # a vector, which is never quantized
    }


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", dict(tie_word_embeddings=True, sliding_window=None)),
        slow("llama", {}),
        slow("gemma2", {}),
        slow("gpt2", dict(n_positions=64)),  # transposed matrices
        slow("gpt_neox", {}),  # interleaved q, k and v
        slow("qwen2_moe", {}),
        slow("gpt_oss", dict(rope_parameters=dict(rope_type="default", rope_theta=1e4))),
        slow("mamba", {}),  # its matrices stand on the left of a product
    ],
)
def test_it_agrees_with_llama_imatrix(family, settings, text, convert, tmp_path):
    families.build(
        folder := tmp_path / "model", family, **settings | (SHORT if family not in ("gpt2", "mamba") else {})
    )
    found = differences(measure(folder, text, tmp_path), convert(folder).path, text)
    assert len(found) > 8 and {name: each for name, each in found.items() if not each < 0.01} == {}


@pytest.mark.sweep
def test_reordered_columns_and_a_draft_layer_agree_too(make_qwen, text, convert, tmp_path):
    folder, _ = make_qwen(quant="none")
    found = differences(measure(folder, text, tmp_path), convert(folder).path, text, "--nextn")
    assert any("nextn" in name for name in found) and any("ssm_out" in name for name in found)
    assert {name: each for name, each in found.items() if not each < 0.05} == {}


@pytest.mark.sweep
def test_a_draft_layer_with_experts_is_calibrated(text, convert, tmp_path):
    families.build(folder := tmp_path / "model", "glm4_moe", **SHORT, num_hidden_layers=3)
    draft = {n: 1 + torch.rand(64) for n in ("enorm", "hnorm", "shared_head.norm")} | {"eh_proj": torch.randn(64, 128)}
    edit_weights(
        folder / "model.safetensors", lambda ts: ts | {f"model.layers.2.{n}.weight": t for n, t in draft.items()}
    )
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    found = differences(measure(folder, text, tmp_path), convert(folder).path, text, "--nextn")
    assert "blk.2.ffn_down_exps.weight" in found and {name: each for name, each in found.items() if each > 0.1} == {}


@pytest.mark.sweep
def test_a_merged_adapter_is_what_is_measured(wide, text, convert, tmp_path):
    reported.trained_lora(tf.AutoModelForCausalLM.from_pretrained(wide)).save_pretrained(lora := tmp_path / "lora")
    ours = measure(wide, text, tmp_path, merge_lora=lora, reporter=(reporter := StopsAt()))
    assert max(differences(ours, convert(wide, merge_lora=lora).path, text).values()) < 0.01
    assert "Measuring the imatrix" in reporter.totals


@pytest.mark.sweep
def test_llama_imatrix_measures_a_model_without_a_reference(wide, text, convert, tmp_path):
    folder = reported.save(tmp_path / "model", tf.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32))
    edit_json(folder / "config.json", architectures=["LLaMAForCausalLM"], auto_map={"AutoModelForCausalLM": "own.Own"})
    ours = measure(folder, text, tmp_path, reporter=(reporter := StopsAt()), skip_checks=["miniature", "code"])
    assert any("llama-imatrix" in step for step in reporter.steps)
    assert max(differences(ours, convert(wide).path, text).values()) < 0.01
    with pytest.raises(portkit.InputError, match=r"--rounding gptq has to run the model.*--trust-remote-code"):
        convert(folder, outtype="q4_0", rounding="gptq", skip_checks=["code"])
    mix = convert(folder, outtype="q4_k_m", imatrix=ours.path, skip_checks=["code"])
    fitted = convert(folder, outtype=None, fit=mix.size + 9000, imatrix=ours.path, skip_checks=["code"])
    assert mix.size <= fitted.size <= mix.size + 9000 and any("no gradients" in each for each in fitted.warnings)


@pytest.mark.sweep
def test_a_stopped_run_resumes_and_gives_the_same_bytes(wide, tmp_path):
    whole = measure(wide, None, tmp_path / "whole", calibration_tokens=6144, reporter=(first := StopsAt()))
    with pytest.raises(KeyboardInterrupt):
        measure(wide, None, tmp_path, calibration_tokens=6144, reporter=StopsAt("Measuring the imatrix", 3))
    resumed = measure(wide, None, tmp_path, calibration_tokens=6144, reporter=(second := StopsAt()))
    assert (resumed.sha256, resumed.tokens) == (whole.sha256, 6144) and not list(tmp_path.glob(".*"))
    assert second.totals["Measuring the imatrix"] < first.totals["Measuring the imatrix"]


@pytest.mark.sweep
def test_more_tokens_than_a_text_has(wide, text, tmp_path):
    assert measure(wide, None, tmp_path, calibration_tokens=65536).tokens == 65536  # the rest are sampled
    short = measure(wide, text, tmp_path, calibration_tokens=65536)
    assert short.tokens < 65536 and "has only" in short.warnings[0]
