"""`--fit-memory` and `--fit-kl`, measured again in llama.cpp's own programs."""

import re
import subprocess

import pytest

import portkit
from tests.support import PYTHIA, mean_kl, published, reference, tool

pytestmark = pytest.mark.sweep
QUICKLY = dict(calibration_tokens=1024, skip_checks=["miniature"])


@pytest.fixture(scope="module", params=["checkpoint", "gguf"])
def source(request, tmp_path_factory):
    if request.param == "checkpoint":
        return published(PYTHIA)
    return portkit.convert(published(PYTHIA), outfile=tmp_path_factory.mktemp("pythia"), verify=False).path


def allocated(path, context):
    """The bytes of each buffer that llama.cpp really allocates, from its log."""
    command = [tool("llama-completion"), "-m", path, "-c", str(context), "-p", "a", "-n", "9", "-v", "-lm", "none"]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL).stderr
    sizes = dict(re.findall(r"(\w+ +(?:model|KV|compute)) buffer size = +([\d.]+) MiB", log))
    return {name.split()[1] + name.split()[0]: float(size) * 2**20 for name, size in sizes.items()}


def test_the_file_runs_in_that_memory_and_uses_it(source, tmp_path):
    result = portkit.convert(source, fit_memory="100MB", context=2048, outfile=tmp_path, **QUICKLY)
    buffers = allocated(result.path, 2048)
    assert 95e6 < result.manifest.memory <= 100e6 and result.usage.run.endswith("-- -c 2048")
    (file,) = portkit.inspect(result.path, context=2048).files
    assert file.memory.total == result.manifest.memory and file.memory.cache == pytest.approx(
        buffers["KVCPU"], rel=0.01
    )
    assert file.memory.weights == pytest.approx(
        sum(size for name, size in buffers.items() if "model" in name), rel=0.01
    )
    with pytest.raises(portkit.InputError, match="No file of this model runs in 100MB with a context of 65,536"):
        portkit.convert(source, fit_memory="100MB", context=65536, outfile=tmp_path / "b.gguf", **QUICKLY)


def test_the_file_is_just_within_the_kl(source, tmp_path):
    result = portkit.convert(source, fit_kl=0.3, outfile=tmp_path, **QUICKLY)
    assert result.path.name.endswith("-KL0_3.gguf") and 0.18 < result.manifest.quality["mean_kl"] <= 0.3
    assert mean_kl(result.path, reference(published(PYTHIA))) == pytest.approx(0.3, rel=0.5)
