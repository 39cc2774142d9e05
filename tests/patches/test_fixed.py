from pathlib import Path

import pytest

import portkit
from portkit.patching.registry import all_patches
from portkit.system.worker import Worker
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin, recorded_states
from tests.support import BEFORE_LORA_RENAME

MENDING = [name for name, patch in all_patches().items() if patch.standing != "ours"]


@pytest.fixture(scope="module")
def tried():
    call = f"__import__('runpy').run_path({str(Path(__file__).with_name('mending.py'))!r})['answers']()"
    return Worker(ensure_tree(pin())).run(eval, call, {})


def test_every_patch_that_mends_a_defect_can_retire():
    assert [name for name in MENDING if not all_patches()[name].fixed] == []


def test_each_sees_its_defect_at_the_pin_unless_it_is_recorded_as_fixed(tried):
    assert {name: "fixed upstream" for name in MENDING if tried["as_it_is"][name]} == recorded_states()


def test_each_sees_its_defect_gone_once_it_is_mended(tried):
    assert [name for name in MENDING if tried["when_mended"][name] is not True] == []


def test_an_unrelated_failure_is_no_fix(tried):
    assert [name for name in MENDING if tried["when_failing"][name]] == []


def test_trials_leave_nothing_behind(tried):
    assert tried["untouched"]


@pytest.mark.sweep
def test_a_conversion_runs_the_built_in_trials_only_away_from_the_pin(good, tmp_path):
    (wrapper := tmp_path / "convert_wrapper.py").write_text(
        "from portkit.patching import Sample\nfrom portkit.system.worker import server\n"
        "if server._parent:\n    Sample.convert = None\nPATCHES = ()\n"
    )

    def convert(commit):
        return portkit.convert(
            good, wrapper=wrapper, outfile=tmp_path / f"{commit}.gguf", upstream=commit, verify=False
        )

    assert "tokenizer_splitting" in convert(pin()).patches
    with pytest.raises(portkit.ConversionError, match="its trial of upstream's code failed"):
        convert(BEFORE_LORA_RENAME)
