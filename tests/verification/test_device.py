"""The ET backend's names, on logs in its forms: none of this has run on that hardware."""

import json

import pytest

import portkit
from portkit.verification.device import check_device
from tests.runtime.test_binaries import wrapped
from tests.support import PYTHIA, published

NODE = (
    "node #  2 (   MUL_MAT):               Qcur-0 (  32K) [{0:>5}         ] use=1,c=1:  blk.0.attn_q.weight (  16K)\n"
)


def log(*backends):
    splits = (f"\n## SPLIT #{i}: {name} # 0 inputs\n{NODE.format(name)}" for i, name in enumerate(backends))
    return "load_tensors: offloaded 3/3 layers to GPU\n" + "".join(splits)


@pytest.mark.parametrize("device", ["ET", "ET0"])
@pytest.mark.parametrize("backend", ["ET", "ET0"])
def test_either_name_matches_either_log(device, backend):
    assert check_device(device, log(backend)).status == "passed"
    assert "Qcur-0" in check_device(device, log(backend, "CPU")).detail


def test_another_device_of_the_kind_is_not_the_one():
    assert check_device("CUDA0", log("CUDA0", "CUDA1")).status == "failed"


@pytest.mark.parametrize("known", ["ET", "ET0"])
@pytest.mark.parametrize("device", ["ET", "ET0"])
def test_either_name_reaches_either_build(device, known, good_gguf, good, rpc, tmp_path):
    """The RPC device plays the part: the runtime knows it as `known`, and logs it as ET."""
    script = f"""
        for word; do shift; [ "$word" = {known} ] && word=RPC0; set -- "$@" "$word"; done
        "$REAL" "$@" 2> "$0.log"; code=$?
        sed '/SPLIT/s/RPC0[[][^]]*]/ET/' "$0.log" >&2; exit $code
    """
    runtime = wrapped(tmp_path, "llama-perplexity", script)
    check = portkit.verify(good_gguf, source=good, device=device, runtime=runtime, runtime_args=rpc)["device"]
    assert check.status == "passed", check.detail


def test_inspect_says_what_a_backend_lacks(good, run):
    found = json.loads(run("inspect", published(PYTHIA), "--device", "ET", "--json").out)["device"]
    assert [name.split()[0] for name in found["missing_operations"]] == ["ROPE"]
    assert "q8_0" in found["types"] and {"q4_k", "bf16"} <= set(found["missing_types"])
    assert "has every operation" in run("inspect", good, "--device", "ET0").out
    assert "RMS_NORM" in portkit.inspect(good, device="BLAS").device.missing_operations
    assert "--device takes: BLAS" in run("inspect", good, "--device", "abacus").err
