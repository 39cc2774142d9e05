"""Quantizing, splitting and joining a GGUF, against llama-quantize."""

import hashlib
import shutil

import numpy as np
import pytest
import transformers as tf

import portkit
from portkit.system.worker import Worker
from tests.inputs import reported
from tests.support import metadata, quantize, read_gguf, slow, tensor, tensor_bytes, write_imatrix


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A bf16 mixture of experts whose rows fill the blocks of a K-quant."""
    sizes = dict(hidden_size=256, intermediate_size=256, head_dim=64, num_local_experts=3, max_position_embeddings=64)
    folder = reported.save(tmp_path_factory.mktemp("wide"), reported.tiny(tf.MixtralConfig, **sizes).bfloat16())
    return portkit.convert(folder, outfile=folder / "Wide-BF16.gguf", verify=False, skip_checks=["miniature"]).path


@pytest.mark.parametrize(
    ("outtype", "guided"), [("q4_k_m", True), ("q8_0", False), slow("f16", False), slow("iq2_xs", True)]
)
def test_it_gives_llama_quantizes_bytes(outtype, guided, wide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imatrix = write_imatrix(tmp_path / "imatrix", wide) if guided else None
    result = portkit.convert(wide, outtype=outtype, imatrix=imatrix, tensor_types=["attn_v=q5_0"] * guided, max_kl=9)
    flags = ["--imatrix", "imatrix", "--tensor-type", "attn_v=q5_0"] * guided
    assert result.path == tmp_path / f"Wide-{outtype.upper()}.gguf" and result.report["tensors"].status == "passed"
    assert result.path.read_bytes() == quantize(wide, tmp_path / "theirs.gguf", outtype, *flags).read_bytes()
    assert result.manifest.verdict == "proven against its input"
    assert result.sha256 == hashlib.sha256(result.path.read_bytes()).hexdigest()


def test_a_quantized_input_needs_the_flag(wide, tmp_path):
    small = quantize(wide, tmp_path / "small.gguf", "q8_0")
    with pytest.raises(portkit.InputError, match=r"already quantized \(Q8_0\).*--allow-requantize"):
        portkit.convert(small, outtype="q4_0", outfile=tmp_path)
    again = portkit.convert(small, outtype="q4_0", outfile=tmp_path, allow_requantize=True).path
    assert again.read_bytes() == quantize(small, tmp_path / "theirs.gguf", "q4_0", "--allow-requantize").read_bytes()


def test_splitting_and_joining_lose_nothing(wide, tmp_path):
    split = portkit.convert(wide, outfile=tmp_path / "a.gguf", upstream_args=["--split-max-size", "700K"])
    assert len(split.files) > 2 and all(path.stat().st_size <= 700_000 for path in split.files)
    assert {name: value for path in split.files for name, value in tensor_bytes(path).items()} == tensor_bytes(wide)
    hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in split.files]
    assert [each.sha256 for each in split.manifest.outputs] == hashes
    joined = portkit.convert(split.files[-1], outfile=tmp_path / "a.gguf")
    assert joined.path.read_bytes() == wide.read_bytes() and all(path.exists() for path in split.files)
    small = portkit.convert(split.path, outtype="q6_k", outfile=tmp_path / "b.gguf").path
    assert small.read_bytes() == quantize(split.path, tmp_path / "theirs.gguf", "q6_k").read_bytes()


def test_a_row_that_is_written_wrongly_is_named(wide, tmp_path, monkeypatch):
    from portkit.conversion import requantizing

    def swapping(*arguments, real=requantizing.quantizer):
        return lambda rows, guide: np.ascontiguousarray(real(*arguments)(rows, guide)[::-1])

    monkeypatch.setattr(requantizing, "quantizer", swapping)
    monkeypatch.setattr(requantizing.server, "send", lambda *_: None)
    monkeypatch.setattr(Worker, "run", lambda _, job, *more: getattr(requantizing, job.__qualname__)(*more))
    with pytest.raises(portkit.ConversionError, match=r"output\.weight \(Q6_K, rows 0, 1, 2"):
        portkit.convert(wide, outtype="q4_k_m", outfile=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "is a GGUF already"),
        ("--outtype q4_0 --rounding gptq", "needs a checkpoint"),
        ("--outtype q4_0 --tensor-type nothing=q8_0", "matches no matrix"),
        ("--outtype q4_0 -o INPUT", "is one of the inputs"),
        ("--outtype q4_0 NAN", "has a NaN"),
        ("--fit-kl 0", "takes a mean KL"),
        ("--fit-memory 4bpw", "takes a size"),
        ("--outtype q4_0 --context 99", "--fit-memory counts"),
    ],
)
def test_what_cant_be_done_is_refused(flags, words, wide, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = read_gguf(path := shutil.copy(wide, tmp_path / "in.gguf"), "r+")
    tensor(reader, "output.weight")[3, :2] = 255 if "NAN" in flags else 0
    reader.data.flush()
    done = run("convert", path, *flags.replace("INPUT", str(path)).replace("NAN", "").split())
    assert done.code == 2 and words in done.err and list(tmp_path.iterdir()) == [path], done.err


@pytest.mark.sweep
def test_a_gguf_is_calibrated_and_fitted(wide, tmp_path):
    limit = wide.stat().st_size // 3
    result = portkit.convert(wide, fit=limit, outfile=tmp_path, upstream_args=["--split-max-tensors", "5"], max_kl=9)
    assert 0.9 * limit < result.size <= limit and result.imatrix.exists()
    assert metadata(result.path)["quantize.imatrix.entries_count"] > 10
