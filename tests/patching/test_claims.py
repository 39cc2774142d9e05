"""A wrapper's list of patches is compared with those that fire."""

import pytest

import portkit
from portkit.conversion.port import builtin_ports, open_port
from portkit.patching.registry import all_patches, wrapper_patches
from portkit.ports.lock import read_lock
from tests.inputs import nemotron

WRAPPER = """
from portkit.patches import gpt2_masks, tokenizer_bos, tokenizer_splitting
PATCHES = ({})
SOMETIMES = ({})
"""


@pytest.mark.parametrize(
    ("listed", "sometimes", "without", "words"),
    [
        ("tokenizer_bos tokenizer_splitting", "", [], []),
        ("tokenizer_bos", "tokenizer_splitting gpt2_masks", [], []),
        ("tokenizer_bos tokenizer_splitting", "", ["tokenizer_bos"], []),
        ("tokenizer_bos tokenizer_splitting gpt2_masks", "", [], ["lists gpt2_masks"]),
        ("tokenizer_bos", "", [], ["tokenizer_splitting also fixed"]),
    ],
)
def test_a_wrong_list_gets_a_warning(listed, sometimes, without, words, good, convert, tmp_path):
    (tmp_path / "port").mkdir()
    (tmp_path / "port/port.toml").write_text('format = 1\nfamily = "llama"\n')
    lists = ("".join(f"{name}.PATCH," for name in names.split()) for names in (listed, sometimes))
    (tmp_path / "port/convert_wrapper.py").write_text(WRAPPER.format(*lists))
    warnings = convert(tmp_path / "port", source=good, without=without).warnings
    assert len(warnings) == len(words) and all(map(str.__contains__, warnings, words))


def mending(names):
    return {name for name in names if all_patches()[name].standing != "ours"}


def listed(port, name="PATCHES"):
    return {patch.name for patch in wrapper_patches(open_port(port).wrapper, name)}


@pytest.mark.parametrize("port", [name for name, folder in builtin_ports().items() if (folder / "port.lock").exists()])
def test_a_locked_port_lists_exactly_what_fired(port):
    assert listed(port) == mending(read_lock(open_port(port)).patches)


def of_the_model(result):
    """The generated checkpoints borrow a tokenizer, whose patches say nothing of the real one's."""
    assert not result.warnings
    return {name for name in mending(result.patches) if not name.startswith("tokenizer_")}


def test_the_nemotron_ports_list_what_fires(make_nemotron, convert, tmp_path):
    base = make_nemotron("dense")
    assert of_the_model(convert("nemotron_h_4b_base", source=base)) == listed("nemotron_h_4b_base")
    nemotron.make_adapter(tmp_path / "adapter", base)
    wrapper = open_port("nemotron_h_lora").wrapper
    result = portkit.convert_lora(tmp_path / "adapter", base=base, wrapper=wrapper, outfile=tmp_path, verify=False)
    assert of_the_model(result) == listed("nemotron_h_lora") | {"nemotron_h_dense"}


def test_the_nvfp4_port_lists_what_fires(make_qwen, convert):
    result = convert("qwen3_5_nvfp4", source=make_qwen()[0])
    assert of_the_model(result) == listed("qwen3_5_nvfp4")
