"""The shipped verdicts, and how they are made and shown."""

import json

import pytest
import transformers as tf

import portkit
from portkit.atlas import generate, verdicts
from portkit.system import worker
from portkit.upstream.atlas import Atlas, AtlasEntry, Rule, shipped_atlas
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.support import ROOT


def test_the_atlas_is_the_pins_and_has_each_architecture_that_it_converts():
    registered = worker.Worker(ensure_tree(pin())).run(worker.module("portkit.wrappers.vendor").supported_models)
    assert (shipped_atlas().commit, shipped_atlas().transformers) == (pin(), tf.__version__), "run `make atlas`"
    assert {each.name for each in portkit.architectures()} == {line.split()[1] for line in registered}


@pytest.mark.quick
def test_the_manual_shows_the_shipped_verdicts():
    page = (ROOT / "docs/architectures.md").read_text(encoding="utf-8")
    assert verdicts.render_page(shipped_atlas(), page) == page
    assert verdicts.tally(portkit.architectures()) in " ".join((ROOT / "README.md").read_text("utf-8").split())


@pytest.mark.parametrize("family", ["olmo", pytest.param("qwen3_moe", marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_a_sample_of_the_survey_gives_the_shipped_rules(family):
    (found,), (stored,) = generate.generate_atlas(only=[family]).families[family], shipped_atlas().families[family]
    assert found.rules and (found.rules, found.refused) == (stored.rules, stored.refused)


@pytest.mark.quick
def test_the_command_names_verdicts_and_settings(run):
    listed = {each["name"]: each for each in json.loads(run("architectures", "--json").out)}
    assert listed["OlmoForCausalLM"]["verdict"] == "proven except"
    assert listed["BertModel"]["verdict"] == "without a reference" and listed["BertModel"]["reason"]
    done = run("architectures", "OLMOE")
    assert "clip_qkv" in done.out and "Llama" not in done.out and "random weights" in done.err
    assert run("architectures", "no-such-model").code == 2


def test_a_report_has_what_changed_and_nothing_else(tmp_path):
    def atlas(**entries):
        families = {name: [AtlasEntry(architecture=name, **entry)] for name, entry in entries.items()}
        return Atlas(commit=pin(), transformers="5", architectures={name: name for name in entries}, families=families)

    clips = dict(rules=[Rule(setting="clip", wrong=[True])])
    before = atlas(same=clips, mended=clips, worse={}, broken={}, gone={})
    after = atlas(same=clips, mended={}, worse=dict(refused=["act"]), broken=dict(fault="It | aborts."), new={})
    assert verdicts.changes(before, after) == {
        "broken": "was proven, and is now refused: It | aborts.",
        "gone": "no longer converts",
        "mended": "now follows clip",
        "new": "new: proven",
        "worse": "now refuses act",
    }
    for folder in ("src/portkit/upstream", "docs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "docs/architectures.md").write_text(f"Kept.\n{verdicts.MARK}Stale.\n")
    data, page = generate.write_atlas(after, tmp_path)
    assert Atlas.read(data) == after and page.read_text().startswith("Kept.") and "Stale" not in page.read_text()
    assert "| broken | It \\| aborts. |" in page.read_text()
