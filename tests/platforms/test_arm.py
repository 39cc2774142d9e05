"""The kernels' property tests, with the kernels compiled for aarch64 and run in qemu. The answers are x86's."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from portkit.gguf_file.types import tensor_type
from portkit.quantization import compiler, encoders, quantizers
from tests.quantization import test_kernels, test_quantizers

pytestmark = [pytest.mark.platforms, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """In the place of `quantizers.kernel`."""
    program, folder = tmp_path_factory.mktemp("arm") / "kernels", Path(compiler.__file__).parent
    flags = [*(each for each in compiler.FLAGS if each != "-shared"), "-O2", "-fno-math-errno", "-rdynamic"]
    sources = [Path(__file__).with_name("harness.c"), folder / "blocks.c", folder / "q8_0.c"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", program], check=True)

    def kernel(source, target, _=None):
        def run(rows, importance):
            name = f"q8_0_from_{source.lower()}" if target == "Q8_0" else f"to_{target.lower()}"
            columns = rows.shape[1] // tensor_type(source).block_bytes
            size = len(rows) * columns // tensor_type(target).block * tensor_type(target).block_bytes
            words = [name, tensor_type(source).number, len(rows), columns, rows.size, size]
            command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, *map(str, words)]
            data = rows.tobytes() + (b"" if importance is None else importance.tobytes())
            done = subprocess.run(command, input=data, capture_output=True, check=True)
            return np.frombuffer(done.stdout, np.uint8).reshape(len(rows), -1)

        return run

    return kernel


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), source=st.sampled_from(list(quantizers.FLOATS)))
def test_each_kernel_gives_the_bytes_of_ggml_on_x86(on_arm, monkeypatch, seed, source):
    monkeypatch.setattr(quantizers, "kernel", on_arm)
    test_quantizers.test_each_kernel_gives_ggmls_bytes.hypothesis.inner_test((), seed, source)


@settings(max_examples=200)
@given(test_kernels.blocks())
def test_q8_0_gives_upstreams_bytes(on_arm, values):
    found = on_arm(encoders.NAMES[values.dtype], "Q8_0")(values.view(torch.uint8).numpy()[None], None)
    assert found.tobytes() == test_kernels.upstream(values, "Q8_0")
