"""--rounding gptq, judged by llama.cpp against transformers on a text that calibration didn't see."""

import json

import pytest
import torch
import transformers as tf

import portkit
from portkit.conversion.port import Port
from portkit.ports.lock import Lock, staleness
from tests.fitting.conftest import StopsAt
from tests.inputs import families, reported
from tests.support import edit_json, failed, mean_kl, read_gguf, reference, slow, tensor, tensor_bytes

GPTQ = dict(rounding="gptq", calibration_tokens=4096)
WIDE = dict(hidden_size=256, intermediate_size=256, max_position_embeddings=128, initializer_range=0.05)


def types(path):
    return {name: each[0] for name, each in tensor_bytes(path).items()}


@pytest.mark.parametrize("outtype", ["q4_k_m", slow("q2_k"), slow("q4_0"), slow("iq4_xs"), slow("q6_k")])
def test_the_file_is_better_is_proven_and_hides_no_swapped_heads(outtype, wide, convert):
    ours = convert(wide, outtype=outtype, verify=True, **GPTQ)
    plain, model = convert(wide, outtype=outtype, imatrix=ours.imatrix), reference(wide)
    assert (ours.size, types(ours.path)) == (plain.size, types(plain.path)) and not plain.manifest.rounding
    assert mean_kl(ours.path, model, expand=True) < 0.85 * mean_kl(plain.path, model, expand=True)
    assert "depend on the machine" in json.loads(ours.manifest_path.read_text())["rounding"]["note"]

    rows = tensor(reader := read_gguf(ours.path, "r+"), "blk.1.attn_v.weight")
    rows[:64], rows[64:128] = rows[64:128].copy(), rows[:64].copy()
    reader.data.flush()
    assert "tensors" in failed(portkit.verify(ours.path, source=wide))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", dict(moe_intermediate_size=64, norm_topk_prob=True)),
        ("phi3", {}),
        ("gpt2", dict(n_embd=256, n_inner=256, n_positions=128)),
        ("gemma2", dict(sliding_window=4096)),  # a norm stands between its matrices and the residual stream
        ("deepseek_v3", dict(num_key_value_heads=4)),
    ],
)
def test_other_families(family, settings, convert, tmp_path):
    model = families.build(folder := tmp_path / "model", family, **(WIDE if family != "gpt2" else {}) | settings)
    ours = convert(folder, outtype="q4_0", verify=True, **GPTQ)
    plain = convert(folder, outtype="q4_0", imatrix=ours.imatrix)
    kls = [mean_kl(each.path, model, bos=families.bos(model), expand=True) for each in (ours, plain)]
    assert kls[0] < kls[1] and ours.manifest.rounding.plain_kl == pytest.approx(kls[1], rel=0.6)


@pytest.mark.sweep
def test_reordered_columns_and_a_split_file(make_qwen, convert):
    folder, _ = make_qwen(quant="none")
    ours = convert(folder, outtype="q5_0", verify=True, upstream_args=["--split-max-tensors=20"], **GPTQ)
    assert len(ours.files) > 1 and ours.manifest.rounding.kl < 0.9 * ours.manifest.rounding.plain_kl


@pytest.mark.sweep
def test_a_stopped_run_resumes_after_its_last_layer(convert, tmp_path):
    families.build(folder := tmp_path / "model", "llama", **WIDE, num_hidden_layers=4)
    whole = convert(folder, outtype="q4_0", **GPTQ)
    options = dict(outtype="q4_0", outfile=tmp_path / "again/a.gguf", **GPTQ)
    with pytest.raises(KeyboardInterrupt):  # its imatrix is of other tensors, and must be neither used nor kept
        convert(folder, **options, upstream_args=["--fuse-qkv"], reporter=StopsAt("Rounding with GPTQ", 1))
    with pytest.raises(KeyboardInterrupt):
        convert(folder, **options, reporter=StopsAt("Rounding with GPTQ", 2))
    resumed = convert(folder, **options, reporter=(reporter := StopsAt()))
    assert resumed.sha256 == whole.sha256 and reporter.totals["Rounding with GPTQ"] <= 2
    assert not list(resumed.path.parent.glob(".*"))


@pytest.mark.sweep
def test_plain_rounding_is_kept_where_it_is_no_worse(convert, tmp_path):
    torch.manual_seed(0)
    model = reported.tiny(tf.LlamaConfig, **WIDE)
    model.lm_head.weight.data.zero_()  # every rounding gives the same predictions
    folder = reported.save(tmp_path / "model", model)
    ours = convert(folder, outtype="q4_0", **GPTQ)
    assert not ours.manifest.rounding and any("rounded as llama-quantize" in each for each in ours.warnings)
    assert ours.sha256 == convert(folder, outtype="q4_0", imatrix=ours.imatrix).sha256


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--outtype q8_0 --rounding gptq", "no effect on q8_0"),
        ("--outtype q4_0 --rounding awq", "takes gptq or plain"),
        ("--outtype q4_0 --calibration-tokens 5", "from 1,024"),
    ],
)
def test_flags_that_cant_be_followed(flags, words, good, run, tmp_path):
    done = run("convert", good, *flags.split(), "-o", tmp_path / "a.gguf")
    assert done.code == 2 and words in done.err and not list(tmp_path.iterdir())


@pytest.mark.sweep
def test_more_tokens_than_memory_holds_are_refused_with_a_number_that_fits(wide, convert, monkeypatch):
    monkeypatch.setenv("PORTKIT_MEMORY_GB", "0.03")
    with pytest.raises(portkit.InputError, match=r"--calibration-tokens (\d+) or fewer") as refusal:
        convert(wide, outtype="q4_0", **GPTQ)
    tokens = int(str(refusal.value).split()[-3])
    assert convert(wide, outtype="q4_0", rounding="gptq", calibration_tokens=tokens).imatrix.exists()


@pytest.mark.sweep
def test_a_lock_is_reproduced_by_its_hash_or_else_by_its_quality(wide, hub, run, tmp_path):
    hub.add_folder("org/wide", wide)
    port = tmp_path / "port"
    assert run("new", port, "--source", "org/wide", "--outtype", "q4_0").code == 0
    (port / "port.toml").write_text('rounding = "gptq"\ncalibration_tokens = 2048\n' + (port / "port.toml").read_text())
    assert run("lock", port).code == 0
    lock = Lock.read(port / "port.lock").model_dump(mode="json")
    assert json.loads(run("reproduce", port, "--json").out)["checked"] == "hash"

    elsewhere = dict(output=lock["output"] | {"sha256": "0" * 64})
    edit_json(port / "port.lock", **elsewhere, tensors=lock["tensors"] | {"blk.0.attn_q.weight": "0" * 64})
    done = run("reproduce", port)
    assert done.code == 0 and "in quality, and not in its hash" in done.out
    edit_json(port / "port.lock", rounding=lock["rounding"] | {"kl": lock["rounding"]["kl"] / 2})
    done = run("reproduce", port)
    assert done.code == 1 and "the mean KL on the held-out text" in done.out
    edit_json(port / "port.lock", calibration_flags=[])
    assert "port.toml calibrates with" in staleness(Port.read(port), Lock.read(port / "port.lock"))[0]


@pytest.mark.sweep
def test_a_release_rounds_the_types_that_it_can_and_says_so(wide, tmp_path):
    (done,) = portkit.release(wide, types=["q8_0", "q4_0", "5bpw"], outdir=tmp_path, **GPTQ)
    card = (tmp_path / "README.md").read_text()
    assert not done.failed and "Rounded with GPTQ: " in card and "--rounding gptq" in card
    assert {each.type: each.rounding for each in done.record.files} == {"q8_0": None, "q4_0": "gptq", "5bpw": "gptq"}
    assert not portkit.release(wide, types=["q8_0", "q4_0", "5bpw"], outdir=tmp_path, **GPTQ)[0].made
