import json
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import portkit
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import new_context
from portkit.conversion.port import Port
from portkit.conversion.target import resolve_target
from portkit.fitting.calibration import prepare_calibration
from portkit.fitting.search import Search
from portkit.options import Options
from portkit.pipeline import stages
from portkit.ports.lock import Lock
from portkit.runtime.binaries import open_runtime
from portkit.system.machine import file_sha256
from tests.inputs import families, reported
from tests.support import gguf_py, quantize, slow


def types(path):
    return {each.name: each.tensor_type.name for each in gguf_py().GGUFReader(path).tensors if len(each.shape) > 1}


@pytest.mark.parametrize(
    ("outtype", "options", "flags"),
    [
        (
            "q4_k_m",
            dict(tensor_types=[r"blk\.1\.ffn=Q2_K", "ffn=q8_0"]),
            r"--tensor-type blk\.1\.ffn=Q2_K --tensor-type ffn=q8_0",
        ),
        (
            "q8_0",
            dict(token_embedding_type="q4_0", output_tensor_type="f16"),
            "--token-embedding-type q4_0 --output-tensor-type f16",
        ),
    ],
)
def test_the_type_flags_mean_what_they_mean_to_llama_quantize(outtype, options, flags, wide, convert, tmp_path):
    by_hand = quantize(convert(wide, outtype="bf16").path, tmp_path / "hand.gguf", outtype, *flags.split())
    result = convert(wide, outtype=outtype, **options)
    assert result.sha256 == file_sha256(by_hand) != convert(wide, outtype=outtype).sha256
    assert result.manifest.type_flags == flags.split()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--outtype q4_k_m --tensor-type attn_x=q8_0", "attn_x"),
        ("--outtype q4_k_m --tensor-type attn_v=q9", "q9 is not a tensor's type"),
        ("--outtype q4_k_m --tensor-type (=q8_0", "not a regular expression"),
        ("--outtype f16 --calibration text", "no effect"),
        ("--outtype q4_k_m --fit 1GB", "Leave out --outtype"),
        ("--fit big", "4.25bpw"),
    ],
)
def test_flags_that_cant_be_followed(flags, words, wide, run, tmp_path):
    done = run("convert", wide, *flags.split(), "-o", tmp_path / "a.gguf", "--skip-check", "miniature")
    assert done.code == 2 and words in done.err and not list(tmp_path.iterdir())


@pytest.mark.sweep
def test_the_smallest_size_that_a_refusal_names_can_be_had(wide, text, convert):
    with pytest.raises(portkit.InputError) as refusal:
        convert(wide, outtype=None, fit="1bpw", calibration=text)
    least = int(re.search(r"give --fit (\d+)", str(refusal.value))[1])
    assert least - 1024 < convert(wide, outtype=None, fit=least, calibration=text).size <= least


def test_a_size_that_cant_be_reached(wide, convert):
    with pytest.raises(portkit.InputError, match=r"The smallest has [\d,]+ bytes"):
        convert(wide, outtype=None, fit="1bpw")


@pytest.mark.sweep
def test_fit_beats_the_mix_of_its_size_on_other_text(wide, text, convert, run, tmp_path):
    mix, ours = convert(wide, outtype="q4_k_m", calibration=text), tmp_path / "fit.gguf"
    flags = ["--calibration", text, "--tensor-type", "blk.1.attn_k=q5_0", "--skip-check", "miniature", "--verify"]
    done = run("convert", wide, "--fit", mix.size, "-o", ours, *flags)
    assert done.code == 0 and ours.stat().st_size <= mix.size, done.err
    plan = json.loads(ours.with_suffix(".gguf.manifest.json").read_text())["plan"]
    assert plan["types"] == types(ours) and plan["types"]["blk.1.attn_k.weight"] == "Q5_0"
    assert plan["tried"][0]["name"] == "by gradients" and plan["tried"][1:]
    assert re.search(r"^layer +attn_k", done.out, re.MULTILINE)

    def score(gguf, *flags):
        """llama.cpp may lose its last lines at exit, and is then run again."""
        flags = ["-m", gguf, "-c", "64", "-t", "1", "--kl-divergence-base", tmp_path / "base", *flags]
        runtime = open_runtime(None, portkit.Reporter())
        return runtime.run("llama-perplexity", *flags, whole=lambda _, log: "-f" in flags or "Median" in log)[1]

    (tmp_path / "other.txt").write_text("\n".join(reported.prose()[500:560]))
    score(convert(wide).path, "-f", tmp_path / "other.txt")
    kls = [float(re.search(r"Mean +KLD: +([\d.]+)", score(each, "--kl-divergence"))[1]) for each in (ours, mix.path)]
    assert kls[0] < 0.85 * kls[1]


@pytest.mark.sweep
def test_a_port_holds_its_matrix_and_plan(wide, text, hub, run, convert, tmp_path):
    hub.add_folder("org/wide", wide)
    assert run("new", tmp_path / "port", "--source", "org/wide", "--outtype", "6bpw").code == 0
    settings = tmp_path / "port/port.toml"
    settings.write_text('calibration = "text.txt"\ntensor_types = ["attn_v=q8_0"]\n' + settings.read_text())
    (tmp_path / "port/text.txt").write_text(text.read_text())
    assert (done := run("lock", tmp_path / "port")).code == 0, done.err
    lock = Lock.read((port := Port.read(tmp_path / "port")).lock_path)
    assert lock.imatrix_sha256 == file_sha256(port.imatrix_path) and lock.plan.types["blk.0.attn_v.weight"] == "Q8_0"

    (tmp_path / "port/text.txt").write_text(text.read_text().upper())  # as if this machine measured otherwise
    assert (done := run("reproduce", port.folder)).code == 0, done.out + done.err
    assert convert(port.folder, outtype=None).sha256 == lock.output.sha256
    port.imatrix_path.write_bytes(port.imatrix_path.read_bytes()[:-4] + bytes(4 * [1]))
    assert (done := run("reproduce", port.folder)).code == 2 and "not the imatrix that was" in done.err


@pytest.mark.parametrize("family", ["llama", slow("mixtral")])
def test_the_fisher_sums_are_those_of_autograd(family, text, tmp_path):
    model = families.build(folder := tmp_path / "model", family, max_position_embeddings=64, initializer_range=0.1)
    options = Options(outtype="q4_0", verify=False, skip_checks=["miniature"], calibration=text)
    with ExitStack() as stack:
        context, _ = stages.prepare(new_context(resolve_target(folder, options), options), stack)
        calibration = stack.enter_context(
            prepare_calibration(context, [Artifact("4bpw", tmp_path / "a.gguf", tmp_path)])
        )
        ours, passages = dict(np.load(Search(context, calibration).fisher_sums)), calibration.schedule.for_gradients
    layer = model.model.layers[0]
    weights = {
        "token_embd": model.model.embed_tokens.weight,
        "blk.0.attn_v": layer.self_attn.v_proj.weight,
        "output": model.lm_head.weight,
        **({"blk.0.ffn_down": layer.mlp.down_proj.weight} if family == "llama" else {}),
    }
    squares = dict.fromkeys(weights, 0)
    for ids in passages * 2:
        predicted = model(torch.tensor([ids])).logits[0, 8:].log_softmax(-1)
        loss = predicted.gather(1, torch.multinomial(predicted.exp(), 1)).sum()
        for name, gradient in zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True):
            squares[name] += gradient.square().numpy() / (4 * len(passages) * len(predicted))
    for name, expected in squares.items():
        assert ours[f"{name}.weight.rows"].sum() == pytest.approx(expected.sum(), rel=0.2), name
        assert np.corrcoef(ours[f"{name}.weight.columns"][0], expected.sum(0))[0, 1] > 0.6, name
