"""One pass writes a file, compares it and runs its lossless weights, and finds what a second conversion would."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import portkit
from portkit.gguf_file.model import GgufModel
from portkit.system.worker import Worker
from portkit.verification.report import VerificationFailed
from portkit.verification.text_size import text_size
from tests.inputs import families, reported
from tests.support import PYTHIA_410M, edit_json, failed, published

WRAPPER = """
from portkit.patching import Ours, Patch, always
from portkit.wrappers import hf

{hook}

PATCHES = (Patch(name="planted", status=Ours(), applies=always, hooks={{{target!r}: hook}}),)
if __name__ == "__main__":
    hf.main(PATCHES)
"""
# It changes one tensor of the source on its way into the converter, so every conversion of it has the fault.
ONE_TENSOR = """
def hook(original, model, tensor, name, layer):
    return original({change} if {when} else tensor, name, layer)
"""


@pytest.fixture
def faulty_port(tmp_path):
    def make(hook, target="LlamaModel.modify_tensors", family="llama"):
        (folder := tmp_path / "faulty").mkdir()
        (folder / "port.toml").write_text(f'format = 1\nfamily = "{family}"\n')
        (folder / "convert_wrapper.py").write_text(WRAPPER.format(hook=hook, target=target))
        return folder

    return make


@pytest.fixture
def jobs(monkeypatch):
    """The names of the jobs that go to workers."""
    names, run = [], Worker.run
    monkeypatch.setattr(Worker, "run", lambda *call, **named: names.append(call[1].__qualname__) or run(*call, **named))
    return names


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of 256, which K-quants need, and a tied head, which llama.cpp asks for twice."""
    torch.manual_seed(0)
    model = reported.tiny(hidden_size=256, intermediate_size=256, initializer_range=0.05, tie_word_embeddings=True)
    return reported.save(tmp_path_factory.mktemp("wide"), model.bfloat16())


@pytest.mark.parametrize(
    ("outtype", "options"),
    [
        ("q4_k_m", {}),
        ("q8_0", {"upstream_args": ["--split-max-tensors", "7", "--no-tensor-first-split"]}),
        ("f16", {"without": ["fast_write"]}),
    ],
)
def test_proving_converts_once_and_gives_the_same_bytes(outtype, options, wide, convert, jobs):
    proven = convert(wide, outtype=outtype, verify=True, **options)
    assert (jobs.count("convert"), jobs.count("predict")) == (1, 1)
    assert proven.report.complete and proven.report["lossless"].figures["mean_kl"] < 1e-8
    plain = convert(wide, outtype=outtype, **options)
    assert [path.read_bytes() for path in proven.files] == [path.read_bytes() for path in plain.files]


@pytest.mark.parametrize("flag", ["--no-lazy", "--use-temp-file"])
def test_a_file_that_the_converter_writes_by_itself_is_proven_afterwards(flag, wide, convert):
    report = convert(wide, outtype="q8_0", verify=True, upstream_args=[flag]).report
    assert report.complete and report["lossless"].threshold == "mean KL 0.0001"


@pytest.mark.parametrize("outtype", ["q8_0", "q4_k_m"])
def test_a_fault_in_the_rounding_is_found_in_the_file(outtype, wide, convert, faulty_port):
    hook = "def hook(original, data, kind):\n    return original(data[::-1] if data.shape == (32, 256) else data, kind)"
    with pytest.raises(portkit.ConversionError, match=r"tensors: .*blk.0.attn_k.weight .*rows 0, 1, 2"):
        convert(faulty_port(hook, "gguf.quants.quantize"), source=wide, outtype=outtype, verify=True)


def test_a_fault_in_a_late_layer_that_no_miniature_has_is_found_and_named(faulty_port, tmp_path):
    torch.manual_seed(0)
    source = reported.save(tmp_path / "deep", reported.tiny(num_hidden_layers=40, initializer_range=0.1).bfloat16())
    # As an overflow would, it goes by the values: only this model has a weight so large.
    (weights := load_file(source / "model.safetensors"))["model.layers.37.mlp.down_proj.weight"][5] *= 200
    reported.write_weights(source, weights)
    port = faulty_port(ONE_TENSOR.format(change="tensor.clamp(-8, 8)", when="True"))
    with pytest.raises(VerificationFailed) as raised:
        portkit.convert(port, source=source, outtype="q8_0", outfile=tmp_path / "m.gguf", verify=True)
    assert failed(report := raised.value.report) >= {"lossless"} and report["tensors"].status == "passed"
    assert report["lossless"].figures["first_layer"] == 37 and not (tmp_path / "m.gguf").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("change", ["tensor * 1.1", "tensor.flip(0)"])
def test_the_few_tokens_of_a_larger_real_model_show_a_fault_in_a_late_layer(change, faulty_port, convert):
    hook = ONE_TENSOR.format(change=change, when='name.endswith("layers.21.mlp.dense_4h_to_h.weight")')
    port = faulty_port(hook, "GPTNeoXModel.modify_tensors", "gpt_neox")
    with pytest.raises(portkit.ConversionError, match=r"lossless: .*first diverge at layer 21"):
        convert(port, source=published(PYTHIA_410M), outtype="q8_0", verify=True)


@pytest.mark.sweep
def test_a_real_model_that_magnifies_rounding_at_far_positions_passes(convert):
    check = convert(published(PYTHIA_410M), outtype="q8_0", verify=True).report["range"]
    assert check.status == "passed" and check.figures["position"] == 2047


def test_two_swapped_experts_are_found(faulty_port, convert, tmp_path):
    families.build(tmp_path / "moe", "qwen3_moe", norm_topk_prob=True, initializer_range=0.2)
    hook = """
def hook(original, model, tensor, name, layer):
    swap = {"layers.1.mlp.experts.3.up_proj": "experts.6.", "layers.1.mlp.experts.6.up_proj": "experts.3."}
    other = next((new for old, new in swap.items() if old in name), None)
    return original(tensor, __import__("re").sub(r"experts\\.\\d\\.", other, name) if other else name, layer)
"""
    port = faulty_port(hook, "Qwen2MoeModel.modify_tensors", "qwen3_moe")
    with pytest.raises(portkit.ConversionError, match=r"lossless: .*first diverge at layer 1"):
        convert(port, source=tmp_path / "moe", outtype="q8_0", verify=True)


class Runs(portkit.Reporter):
    """Counts llama.cpp's paged runs. With a model this small, those are the lossless ones, and each count of memory."""

    count = 0

    def log(self, line):
        self.count += bool(re.search(r"no_alloc += 1", line))


def test_a_release_runs_the_lossless_model_and_the_source_once(wide, tmp_path, jobs):
    options = dict(types="q8_0,q4_k_m,q4_0", skip_checks=["miniature"], reporter=(runs := Runs()))
    (result,) = portkit.release(wide, outdir=tmp_path, **options)
    assert not result.failed and (runs.count, jobs.count("predict")) == (1 + 3, 2)  # the proof's, the quality's
    assert {each.checks["lossless"].result for each in result.record.files} == {"passed"}


def test_a_fault_in_one_output_type_is_found_although_no_token_shows_it(wide, faulty_port, convert):
    when = '"embed" in name and model.ftype.name != "ALL_F32"'
    port = faulty_port(ONE_TENSOR.format(change="tensor[[*range(1022), 1023, 1022]]", when=when))
    with pytest.raises(portkit.ConversionError, match=r"tensors: .*token_embd.weight .*rows 1022, 1023"):
        convert(port, source=wide, outtype="q8_0", verify=True)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_tensor_that_the_converter_changes_in_place_is_changed_once(pickled, faulty_port, convert, tmp_path):
    model = reported.tiny(tie_word_embeddings=True)
    source = reported.save(tmp_path / "m", model)
    if pickled:
        torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    port = faulty_port(ONE_TENSOR.format(change="tensor.mul_(2) / 2", when='"mlp" in name'))
    proven = convert(port, source=source, outtype="q8_0", verify=True)
    assert proven.report.complete and proven.sha256 == convert(port, source=source, outtype="q8_0").sha256


OWN_CODE = """
import os, torch, transformers as tf
class Config(tf.LlamaConfig):
    model_type = "own"
class LLaMAForCausalLM(tf.LlamaForCausalLM):
    config_class = Config
"""
OWN_LOADER = """
    @classmethod
    def from_pretrained(cls, path, *args, **options):
        assert os.path.isdir(path)
        return super().from_pretrained(path, *args, **options)
"""


@pytest.mark.parametrize("code", [OWN_CODE, OWN_CODE + OWN_LOADER], ids=["plain", "with a loader"])
def test_a_checkpoints_own_class_is_the_reference(code, llama, convert):
    (llama / "own.py").write_text(code)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.LLaMAForCausalLM"}
    edit_json(llama / "config.json", model_type="own", architectures=["LLaMAForCausalLM"], auto_map=classes)
    report = convert(llama, outtype="f16", verify=True, trust_remote_code=True).report
    assert report["lossless"].figures["mean_kl"] < 1e-8


@pytest.mark.parametrize(
    ("shapes", "experts", "expected"),
    [
        ({"a": (10**8,)}, None, (128, 4)),
        ({"a": (2 * 10**9,)}, None, (50, 1)),
        ({"a": (7 * 10**10,)}, None, (32, 1)),
        ({"a": (7 * 10**10,), "position_embd.weight": (512, 8)}, None, (128, 1)),
        ({"a": (10**10,), "ffn_up_exps": (256, 25 * 10**8)}, (256, 8), (128, 1)),
    ],
)
def test_a_larger_model_runs_fewer_tokens_but_enough_for_its_experts(shapes, experts, expected, good_gguf):
    model = GgufModel.read(good_gguf)
    (path, tensor), *_ = model.tensors.values()
    counts = dict(zip(("llama.expert_count", "llama.expert_used_count"), experts or (), strict=False))
    header = replace(model.header, metadata=model.header.metadata | counts)
    tensors = {name: (path, replace(tensor, shape=shape)) for name, shape in shapes.items()}
    assert text_size(GgufModel(path, header, tensors), 128) == expected
