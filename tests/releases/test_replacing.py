"""What a release may replace, in its folder and on the hub, and when it makes a file again."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import ModelCard

import portkit
from portkit.system import fingerprint
from portkit.system.worker import Worker
from tests.inputs import reported
from tests.support import edit_json, edit_weights, metadata, write_imatrix

PORT = """
import json
from portkit.patching import *

def name(metadata):
    metadata["general.description"] = json.loads((current().folder / "extra.json").read_text()) + {!r}

PATCHES = (Patch(status=Ours(), applies=always, hooks=editing_metadata(name), name="describe"),)
"""


def retrain(source):
    edit_weights(source / "model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(1.5))


@pytest.mark.parametrize("name", ["Tiny-F16.gguf", "Tiny-F16.gguf.manifest.json", "quality.svg", "release.json"])
def test_someones_file_in_the_folder_stops_the_release_before_any_work(name, again, out, monkeypatch):
    (out / name).write_bytes(mine := (out / "quality.svg").read_bytes() + b"<!-- mine -->")
    with monkeypatch.context() as patch, pytest.raises(portkit.InputError, match=f"{name} would be.*--overwrite"):
        patch.setattr(Worker, "run", None)
        again(types="f16")
    assert (out / name).read_bytes() == mine


def test_someones_file_on_the_hub_too(again, hub, uploaded):
    for name in ("release.json", "Tiny-Q8_0.gguf"):
        hub.commit(repo := f"me/{name}", {name: b'{"mine": 1}'})
        with pytest.raises(portkit.InputError, match=f"{name} in {repo} would be replaced.*--overwrite"):
            again(upload=repo)
        assert not hub.sent
    assert again(upload=repo, overwrite=True).commit and uploaded(repo)[name].startswith(b"GGUF")


def test_every_edit_of_the_card_is_uploaded(again, out, uploaded):
    for old, new in [("", ""), ("## Files", "## First"), ("## First", "## Second")]:
        (out / "README.md").write_text((out / "README.md").read_text().replace(old, new))
        again(upload="me/x")
        assert uploaded()["README.md"] == (out / "README.md").read_bytes() and new.encode() in uploaded()["README.md"]


def test_a_licence_follows_the_source_until_someone_edits_it(again, source, out, uploaded):
    again(source, upload="me/x")
    (source / "LICENSE").write_text("New terms.")
    result = again(source, upload="me/x")
    assert (out / "LICENSE").read_bytes() == uploaded()["LICENSE"] == b"New terms."
    assert result.made == () and not result.warnings
    (source / "LICENSE").rename(source / "LICENSE.md")
    (out / "LICENSE").write_text("Edited.")
    again(source, upload="me/x")
    assert "LICENSE" not in uploaded() and (out / "LICENSE").read_text() == "Edited."


def test_the_hub_stops_serving_old_weights(made, again, source, hub, uploaded):
    again(upload="me/x")
    hub.commit("me/x", {"notes.txt": b"Mine"})
    retrain(source)
    result = again(source, types="q8_0", split_max_size=made[1].record.entry("q4_0").size, upload="me/x")
    shards = {each.file for each in result.record.entry("q8_0").outputs}
    assert len(shards) > 1 and {name for name in uploaded() if name.endswith(".gguf")} == {*shards, "Tiny-Q4_0.gguf"}
    assert b"Q4_0" not in uploaded()["README.md"] and "Modelfile" not in uploaded()
    assert all(name in result.warnings[-1] for name in ("Tiny-Q4_0.gguf", "notes.txt"))


@pytest.mark.sweep
def test_an_upload_from_a_second_folder_adds_to_the_card(again, uploaded, tmp_path):
    again(upload="me/x")
    result = again(upload="me/x", types="f16", outdir=tmp_path / "second")
    assert [each["type"] for each in json.loads(uploaded()["release.json"])["files"]] == ["f16", "q8_0", "q4_0"]
    assert all(f"Tiny-{kind}.gguf".encode() in uploaded()["README.md"] for kind in ("F16", "Q8_0", "Q4_0"))
    assert not result.warnings and "Q8_0" not in (result.folder / "README.md").read_text()


@pytest.mark.sweep
def test_two_releases_at_once_both_reach_the_card(again, out):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda kind: again(types=kind), ["f16", "f32"]))
    assert all(f"Tiny-{kind}.gguf" in (out / "README.md").read_text() for kind in ("F16", "F32", "Q8_0", "Q4_0"))


def test_a_growing_log_makes_nothing_stale(again, source):
    for name in ("train.log", "metrics.json"):
        (source / name).write_text("{}")
    assert again(source).made == ()


@pytest.mark.sweep
def test_a_ports_patch_and_the_files_that_it_reads_count(again, source, out, tmp_path):
    (port := tmp_path / "port").mkdir()
    own = f'[source]\nrepo = "org/base"\nrevision = "{"a" * 40}"\nlicense = "mit"\n'
    (port / "port.toml").write_text(f'format = 1\nfamily = "llama"\n{own}')
    for extra, own in [("a", "1"), ("b", "1"), ("b", "2")]:
        (source / "extra.json").write_text(json.dumps(extra))
        (port / "convert_wrapper.py").write_text(PORT.format(own))
        assert again(port, source=source, types="q8_0", base_model=None).made == ("q8_0",)
        assert metadata(out / "Tiny-Q8_0.gguf")["general.description"] == extra + own
    assert again(port, source=source, types="q8_0", base_model=None).made == ()
    card = ModelCard((out / "README.md").read_text())
    assert card.data.base_model is None and "base" not in card.text.partition("## Files")[0]


def test_a_file_that_convert_made_with_other_flags_is_not_kept(made, again, out, tmp_path):
    (tmp_path / "meta.json").write_text('{"general.author": "other"}')
    words, path = ["--metadata", str(tmp_path / "meta.json")], out / "Tiny-Q8_0.gguf"
    portkit.convert(made[0], outtype="q8_0", outfile=path, verify=True, skip_checks=["miniature"], upstream_args=words)
    assert again().made == ("q8_0",) and "general.author" not in metadata(path)


def test_an_upgrade_makes_the_files_again(again, monkeypatch, tmp_path):
    package = shutil.copytree(fingerprint.PACKAGE, tmp_path / "portkit", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(fingerprint, "PACKAGE", package)
    monkeypatch.setattr(fingerprint, "code_hash", fingerprint.code_hash.__wrapped__)
    assert again(types="q8_0").made == ()
    with (package / "patches/tied_head.py").open("a") as file:
        file.write("# mended")
    assert again(types="q8_0").made == ("q8_0",)


@pytest.mark.sweep
def test_another_text_makes_a_fitted_size_stale(tmp_path):
    model = reported.tiny(hidden_size=256, intermediate_size=256, head_dim=64, max_position_embeddings=64)
    source, text = reported.save(tmp_path / "wide", model.bfloat16()), tmp_path / "text.txt"
    imatrix = portkit.imatrix(source, outfile=tmp_path / "m", skip_checks=["miniature"]).path
    options = dict(outdir=tmp_path / "out", types="6bpw", imatrix=imatrix, calibration=text, skip_checks=["miniature"])
    for lines in (slice(60), slice(60, 120)):
        text.write_text("\n".join(reported.prose()[lines]))
        assert "6bpw" in portkit.release(source, **options)[0].made


def test_what_convert_wrote_from_another_source_is_no_part_of_a_release(made, again, source, tmp_path):
    retrain(source)
    theirs = portkit.convert(
        source, outtype="q8_0", outfile=f"{tmp_path}/plain/", verify=False, skip_checks=["miniature"]
    )
    with pytest.raises(portkit.InputError, match="another source"):
        again(outdir=theirs.path.parent)
    with pytest.raises(portkit.InputError, match="describes another model, Tiny"):
        again(source.rename(tmp_path / "Other"))


def test_an_edited_card_gets_past_someone_elses_and_is_never_reverted(again, out, hub, uploaded):
    hub.commit("me/x", {"README.md": b"A stub"})
    (out / "README.md").write_bytes(edited := (out / "README.md").read_bytes().replace(b"## Files", b"## Mine"))
    assert any("in me/x" in each and "--overwrite" in each for each in again(upload="me/x").warnings)
    again(upload="me/x", overwrite=True)
    assert uploaded()["README.md"] == (out / "README.md").read_bytes() == edited
    (out / "README.md").write_text("Notes")
    again(upload="me/x")
    assert uploaded()["README.md"] == edited


def test_an_older_portkits_imatrix_and_uploads_are_not_taken_as_current(again, out, good_gguf, hub, uploaded, tmp_path):
    given = write_imatrix(tmp_path / "given", good_gguf)
    again(imatrix=given, calibrate=True, upload="me/x")
    edit_json(out / "Tiny.imatrix.manifest.json", drop=["fingerprint", "adapter"], format=1)
    assert again(imatrix=given, calibrate=True).made == ("imatrix",)
    hub.commit("me/x", {"release.json": json.dumps(json.loads(uploaded()["release.json"]) | {"code": None}).encode()})
    result = again(upload="me/x", types="f16", outdir=tmp_path / "second")
    assert b"Q8_0" not in uploaded()["README.md"] and "Tiny-Q8_0.gguf" in result.warnings[-1]
