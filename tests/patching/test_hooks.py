import json

import pytest

import portkit
from portkit.patching import hooked
from portkit.patching.registry import all_patches
from tests.support import ROOT, metadata


class Base:
    flag = "base"

    def method(self, x):
        return [x, "base"]

    @classmethod
    def on_class(cls, x):
        return [x, cls.flag]

    @staticmethod
    def static(x):
        return [x]


class Heir(Base):
    flag = "heir"


class Mixin(Base):
    def method(self, x):
        return [*super().method(x), "mixin"]


class Both(Heir, Mixin):
    flag = "both"


def mark(original, *arguments):
    return [*original(arguments[-1]), "hook"]


@pytest.mark.parametrize("owner", [Base, Heir])
@pytest.mark.parametrize("name", ["on_class", "static"])
def test_a_hook_keeps_the_kind_of_method_and_is_undone(owner, name):
    before, plain = dict(vars(owner)), getattr(Both, name)(1)
    with hooked(owner, name, mark), hooked(owner, name, mark):
        assert getattr(Both, name)(1) == getattr(Both(), name)(1) == [*plain, "hook", "hook"]
    assert dict(vars(owner)) == before


def test_an_inherited_original_is_found_through_the_receivers_mixins():
    with hooked(Heir, "method", mark):
        assert Both().method(1) == [1, "base", "mixin", "hook"]
        assert Mixin().method(1) == [1, "base", "mixin"]


def with_own_patch(folder, hooks, fixed="None"):
    (folder / "convert_wrapper.py").write_text(
        "from portkit.patching import *\n"
        f"PATCHES = (Patch(name='mine', status=Ours(), applies=always, hooks={hooks}, fixed={fixed}),)\n"
    )
    return dict(wrapper=folder / "convert_wrapper.py", outfile=str(folder / "m.gguf"))


@pytest.mark.parametrize("fixed", [False, True])
def test_a_wrappers_own_patch_fires_unless_upstream_is_fixed(fixed, good, tmp_path):
    options = with_own_patch(
        tmp_path, "editing_metadata(lambda m: m.update({'general.author': 'me'}))", f"lambda _: {fixed}"
    )
    result = portkit.convert(good, **options)
    assert ("mine" in result.patches) == ("general.author" in metadata(result.path)) == (not fixed)


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ("{'LlamaModel.moved': print}", "LlamaModel.moved is gone"),
        ("{'LlamaModel.modify_tensors': lambda original, model: 0}", "now takes"),
    ],
)
def test_a_drifted_target_stops_the_run(hooks, words, good, tmp_path):
    with pytest.raises(portkit.ConversionError, match=f"mine is broken.*{words}"):
        portkit.convert(good, **with_own_patch(tmp_path, hooks))


def test_every_patch_states_its_defect_and_imports_no_other():
    for name, patch in all_patches().items():
        assert patch.name == name and patch.defect.endswith(".")
        assert "portkit.patches" not in (ROOT / f"patches/{name}.py").read_text()


@pytest.mark.sweep
def test_patches_shows_another_commit(run):
    states = {row["name"]: row["state"] for row in json.loads(run("patches", "--upstream", "49bfdde", "--json").out)}
    assert states["nvfp4_value_heads"] == "needed"
