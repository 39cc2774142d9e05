import hashlib
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import portkit
from portkit.checkpoint.hub import streaming
from portkit.checkpoint.hub.client import HubFile
from tests.inputs import reported

NAME = "model.safetensors"


@pytest.fixture
def opened(hub, tmp_path_factory, monkeypatch):
    for name, value in dict(PAGE=64, REQUEST=3, AHEAD=6, KEPT=12, GAP=8).items():
        monkeypatch.setattr(streaming, name, value)

    def open_(data, name=NAME):
        hub.served.clear()
        return streaming.RemoteFile.open(
            HubFile.at("a/b", hub.commit("a/b", {name: data}), name), tmp_path_factory.mktemp("r")
        )

    return open_


@pytest.mark.quick
@settings(max_examples=15)
@given(st.integers(1, 3000), st.lists(st.tuples(st.integers(0, 2999), st.integers(1, 400)), max_size=6))
def test_any_reads_give_the_files_bytes_and_its_hash(opened, size, reads):
    file = opened(data := random.Random(size).randbytes(size), NAME if size % 2 else "in-git.txt")
    for start, count in reads:
        start %= size
        assert file.read(start, min(count, size - start), size) == data[start : start + count]
    assert file.sha256() == hashlib.sha256(data).hexdigest()


@pytest.mark.quick
def test_a_page_that_was_wrong_only_when_it_was_used_is_found(opened, hub):
    file = opened(data := random.Random(0).randbytes(5000))
    hub.tampered[NAME] = bytes(5000)
    file.read(4000, 10, 4010)
    hub.tampered[NAME] = data
    with pytest.raises(portkit.ConversionError, match="doesn't have the hash"):
        file.sha256()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Layer 10 is stored before layer 2, and K-quants are written in another order again."""
    torch.manual_seed(0)
    model = reported.tiny(hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=11).bfloat16()
    return reported.save(tmp_path_factory.mktemp("deep"), model)


def both_ways(hub, folder, convert, tmp_path, **options):
    hub.add_folder("org/model", folder)
    streamed, served = convert("org/model", stream=True, **options), dict(hub.served)
    assert not list((tmp_path / "hub-cache").rglob("*.safetensors"))
    hub.drop_after = None
    plain = convert("org/model", **options)
    assert [each.sha256 for each in streamed.manifest.outputs] == [each.sha256 for each in plain.manifest.outputs]
    assert streamed.manifest.source == plain.manifest.source
    assert streamed.path.read_bytes() == plain.path.read_bytes()
    return served


@pytest.mark.parametrize(
    "options", [dict(outtype="auto"), dict(outtype="q4_k_m", upstream_args=["--split-max-tensors", "60"])]
)
def test_streaming_gives_the_same_bytes_over_connections_that_drop(options, deep, hub, convert, tmp_path):
    hub.drop_after, hub.busy["GET .*safetensors"] = 10**6, [(503, {"Retry_After": 0})]
    assert both_ways(hub, deep, convert, tmp_path, **options)[NAME] < 1.1 * (deep / NAME).stat().st_size


@pytest.mark.parametrize("outtype", ["q4_k_m", "bf16"])
@pytest.mark.sweep
def test_a_streamed_model_is_proven_with_one_more_fetch_for_the_reference(outtype, deep, hub, convert, tmp_path):
    served = both_ways(hub, deep, convert, tmp_path, outtype=outtype, strict=True)
    assert served[NAME] < 2.2 * (deep / NAME).stat().st_size


def test_streaming_nvfp4(make_qwen, hub, convert, tmp_path):
    both_ways(hub, make_qwen()[0], convert, tmp_path, outtype="q8_0", verify=True)


@pytest.mark.sweep
def test_streaming_merges_plain_pairs(case, hub, convert, tmp_path):
    folder = case("lora_ok")
    both_ways(hub, folder / "base", convert, tmp_path, merge_lora=folder / "adapter", verify=True)


def test_bytes_with_another_hash_are_not_published(good, hub, convert, tmp_path):
    hub.add_folder("org/model", good)
    data = (good / NAME).read_bytes()
    hub.tampered[NAME] = data[:-2] + bytes(2)
    with pytest.raises(portkit.ConversionError, match=f"{NAME} doesn't have the hash"):
        convert("org/model", stream=True)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.quick
@pytest.mark.parametrize("flags", ["--fit 1GB", "--outtype iq2_xs"])
def test_what_needs_the_weights_is_refused(flags, good, hub, run):
    hub.add_folder("org/model", good)
    assert (done := run("convert", "org/model", "--stream", *flags.split())).code == 2 and "stores none" in done.err
    assert not hub.served


@pytest.mark.quick
def test_the_hubs_redirect_is_used_until_it_expires_and_gets_no_token(opened, hub):
    file = opened(data := random.Random(0).randbytes(5000))
    assert file.read(0, 2000, 2000) == data[:2000]
    hub.signature += 1
    assert file.sha256() == hashlib.sha256(data).hexdigest()
    assert sum("/resolve/" in asked for _, asked in hub.asked) == 2 < len(hub.asked) / 10
    assert hub.tokens_at_storage == {None}
