import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import portkit
from portkit.releases.record import Release
from portkit.system import signing
from tests.inputs import reported
from tests.support import REVISIONS, edit_weights, mean_kl, metadata, reference

QUICKLY = dict(skip_checks=["miniature"])


def times(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_the_files_are_converts_and_the_card_tells_their_quality(made, convert):
    source, result, jobs = made
    text, model = (result.folder / "README.md").read_text(), reference(source)
    assert Release.read(result.folder / "release.json") == result.record and sum("predict" in job for job in jobs) == 2
    for entry in result.record.files:
        path = result.folder / f"Tiny-{entry.type.upper()}.gguf"
        assert path.read_bytes() == convert(source, outtype=entry.type, model_name="Tiny").path.read_bytes()
        assert entry.mean_kl == pytest.approx(mean_kl(path, model), rel=0.5) and f"{entry.mean_kl:.3g}" in text
    data = ModelCard(text).data
    assert (data.base_model, data.base_model_relation, data.license, data.language) == (
        "a/b",
        "quantized",
        "other",
        ["no"],
    )
    assert "&lt;b&gt;[x](y)&lt;/b&gt; | *mine*" in MarkdownIt().render(ModelCard(text).text)
    assert {"Q8_0", "Q4_0"} < set(ElementTree.parse(result.folder / "quality.svg").getroot().itertext())
    lines = (result.folder / "Modelfile").read_text().splitlines()
    eos = json.loads((source / "tokenizer_config.json").read_text())["eos_token"]
    assert {"FROM ./Tiny-Q4_0.gguf", f'PARAMETER stop "{eos}"', "PARAMETER temperature 0.6"} < set(lines)
    assert (result.folder / "LICENSE").read_text() == "Mine." and str(source.parent) not in text


def test_the_cards_figures_are_transformers_and_llama_cpps(made):
    source, result, _ = made
    entry, model = result.record.entry("q8_0"), reference(source)
    assert entry.positions >= 4096 and 0 < entry.kl_standard_error < entry.mean_kl / 10
    assert (
        result.record.parameters == model.num_parameters()
        and metadata(result.folder / "Tiny-Q8_0.gguf")["general.name"] == "Tiny"
    )
    assert entry.continuations == 16 >= entry.equal_continuations > result.record.entry("q4_0").equal_continuations
    text = (result.folder / "README.md").read_text()
    assert "llama-server -hf OWNER/REPO:Q4_0 -c 512" in text and ModelCard(text).data.pipeline_tag == "text-generation"


def test_an_f32_file_continues_every_text_as_its_source_does(again, tmp_path):
    entry = again(types="f32", outdir=tmp_path / "exact").record.entry("f32")
    assert entry.equal_continuations == entry.continuations and entry.mean_kl < 1e-5


@pytest.mark.sweep
def test_a_release_calibrates_by_default_and_a_size_has_a_tag_of_its_own(made, tmp_path):
    (result,) = portkit.release(made[0], outdir=tmp_path, types="q8_0,q4_0,7.5bpw", **QUICKLY)
    assert {each.type: each.uses_imatrix for each in result.record.files} == {
        "q8_0": False,
        "q4_0": True,
        "7.5bpw": True,
    }
    assert (tmp_path / "Tiny-7_5bpw.gguf").exists() and "--imatrix Tiny.imatrix" in result.record.command
    assert len(portkit.release(made[0], outdir=tmp_path, types="q8_0", **QUICKLY)[0].record.files) == 3


def test_a_second_run_does_only_what_is_missing_or_stale(again, tmp_path):
    before = times(out := tmp_path / "out")
    assert again().made == () and times(out) == before
    (out / "README.md").write_text((out / "README.md").read_text().replace("## Files", "## My files"))
    whole = (damaged := out / "Tiny-Q4_0.gguf").read_bytes()
    damaged.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(portkit.InputError, match=r"Tiny-Q4_0\.gguf would be replaced.*--overwrite"):
        again(types="q4_0")
    result = again(types="q4_0", overwrite=True)
    assert result.made == ("q4_0",) and damaged.read_bytes() == whole and len(result.record.files) == 2
    assert times(out)["Tiny-Q8_0.gguf"] == before["Tiny-Q8_0.gguf"] and "My files" in (out / "README.md").read_text()


def test_one_types_failure_loses_no_other_and_leaves_nothing_stale_on_the_card(again, made, run, tmp_path):
    source = shutil.copytree(made[0], tmp_path / "Tiny")
    edit_weights(source / "model.safetensors", lambda t: t["model.embed_tokens.weight"][1000, 0].fill_(1e5))
    done = run(
        "release", source, "--types", "f16,f32", "--outdir", out := tmp_path / "out", "--skip-check", "miniature"
    )
    assert done.code == 1 and "F16 in" in done.err and "of free disk" in done.out, done.err
    text = (out / "README.md").read_text()
    assert "Tiny-F32.gguf" in text and not any(kind in text for kind in ("F16", "Q8_0", "Q4_0"))


@pytest.mark.sweep
def test_a_file_is_split_only_if_it_is_too_large_and_the_cards_command_repeats_it(
    made, again, run, tmp_path, monkeypatch
):
    most = made[1].record.entry("q4_0").size + 100
    result = again(split_max_size=most)
    outputs = result.record.entry("q8_0").outputs
    assert result.made == ("q8_0",) and len(outputs) > 1 and max(each.size for each in outputs) <= most
    assert not (result.folder / "Tiny-Q8_0.gguf").exists()
    (tmp_path / "Tiny").symlink_to(made[0])
    monkeypatch.chdir(tmp_path)
    done = run(*shlex.split(result.record.command)[1:], "--json", "--types", "q8_0")
    assert json.loads(done.out)["releases"][0]["record"]["files"][0]["outputs"] == [
        each.model_dump() for each in outputs
    ]


def test_an_upload_resumes_and_keeps_someones_own_card(again, hub, monkeypatch):
    with pytest.raises(portkit.InputError, match="write token"):
        again(upload="me/Tiny-GGUF")
    monkeypatch.setenv("HF_TOKEN", "writer")
    hub.busy["POST .*/commit/"], hub.spoilt = [(503, {"Retry_After": 0})], {"Tiny-Q8_0.gguf"}
    with pytest.raises(portkit.ConversionError, match="other bytes for Tiny-Q8_0"):
        again(upload="me/Tiny-GGUF", branch="v/1")
    assert (
        hub.private["me/Tiny-GGUF"]
        and "Tiny-Q8_0.gguf" not in hub.commits["me/Tiny-GGUF", hub.refs["me/Tiny-GGUF", "v/1"]]
    )
    hub.sent, hub.spoilt = [], set()
    result = again(upload="me/Tiny-GGUF", branch="v/1")
    assert hub.sent[0] == ["Tiny-Q8_0.gguf"] and hub.sent[-1] == ["README.md"]
    assert result.commit == hub.refs["me/Tiny-GGUF", "v/1"]
    assert hub.commits["me/Tiny-GGUF", result.commit] == {p.name: p.read_bytes() for p in result.folder.iterdir()}

    hub.commit("me/own", own := dict.fromkeys(["README.md", "Modelfile", "LICENSE"], b"Mine"))
    assert own.items() < hub.commits["me/own", again(upload="me/own").commit].items()
    (result.folder / "README.md").write_text("Private notes")
    assert signing.is_ours(hub.commits["me/own", again(upload="me/own", replace_card=True).commit]["README.md"])


@pytest.mark.sweep
def test_a_subfolder_has_its_repositorys_licence_and_a_release_inside_it_settles(made, tmp_path):
    source = shutil.copytree(made[0], tmp_path / "repo/x")
    for name in ("README.md", "LICENSE"):
        (source / name).rename(source.with_name(name))
    options = dict(subfolder="x", types="q4_k_m,q4_k", outdir=source / "gguf", **QUICKLY)
    (first,) = portkit.release(source.parent, **options)
    assert first.record.card["license"] == "other" and (first.folder / "LICENSE").exists()
    (first.folder / "x-Q4_K.gguf").write_text("It should have the other's bytes.")
    assert portkit.release(source.parent, overwrite=True, **options)[0].made == ("q4_k",)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--types q9", "--types takes"),
        ("--types ,", "has to name"),
        ("--outdir SOURCE", "README of its own"),
        ("SOURCE", "Two targets"),
    ],
)
def test_a_release_that_cant_be_made(flags, words, good, run, tmp_path):
    done = run("release", good, "--outdir", tmp_path / "out", *flags.replace("SOURCE", str(good)).split())
    assert done.code == 2 and words in done.err and not (tmp_path / "out").exists()


@pytest.mark.sweep
def test_one_matrix_and_one_search_serve_all(convert, tmp_path):
    model = reported.tiny(hidden_size=256, intermediate_size=256, head_dim=64, max_position_embeddings=64)
    source = reported.save(tmp_path / "wide", model.bfloat16())
    (text := tmp_path / "text.txt").write_text("\n".join(reported.prose()[:60]))
    options = dict(outdir=tmp_path / "out", types="q8_0,q4_k_m,6bpw,1bpw", calibration=text, **QUICKLY)
    (result,) = portkit.release(source, **options)
    assert result.made == ("imatrix", "q8_0", "q4_k_m", "6bpw") and "The smallest" in result.failed["1bpw"]
    assert (
        result.record.entry("q4_k_m").outputs[0].sha256
        == convert(source, outtype="q4_k_m", calibration=text, model_name="wide").sha256
    )
    text.write_text(text.read_text().upper())
    assert portkit.release(source, **options | dict(types="q8_0,q4_k_m"))[0].made == ("imatrix", "q4_k_m")


@pytest.mark.sweep
@pytest.mark.parametrize("repo", ["HuggingFaceTB/SmolVLM-256M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_real_model_of_another_kind(repo, tmp_path):
    (result,) = portkit.release(repo, revision=REVISIONS[repo], outdir=tmp_path, types="q8_0", **QUICKLY)
    assert not result.failed and result.record.files[0].loss < 0.05 and result.record.card["license"] == "apache-2.0"
    assert "VLM" not in repo or result.record.projector.checks["image"].result == "passed"
