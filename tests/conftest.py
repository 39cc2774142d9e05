import itertools
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

import portkit
from portkit.checkpoint.hub import listing
from portkit.cli import main
from portkit.system import worker
from portkit.system.cache import DiskCache
from tests.hub import serving
from tests.inputs import nemotron, qwen35, reported
from tests.support import ROOT, edit_json, read_gguf

# Test processes share the cores, and threads that spin while they wait would starve each other.
os.environ.update(OMP_WAIT_POLICY="passive", HF_HUB_DISABLE_PROGRESS_BARS="1")
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_modules_cache(tmp_path_factory):
    """Where transformers copies trusted code. A worker reads this once, so no single test can set it."""
    os.environ["HF_MODULES_CACHE"] = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture
def convert(tmp_path):
    """portkit.convert, to a fresh f32 file unless told otherwise.

    The miniature and the proof each cost more than a tiny conversion, so they run only if the test asks for them.
    """
    numbers = itertools.count()

    def run(target, **options):
        if not options.get("strict"):
            options["skip_checks"] = [*options.get("skip_checks", ()), "miniature"]
            options.setdefault("verify", False)
        return portkit.convert(
            target, **{"outtype": "f32", "outfile": tmp_path / f"out/{next(numbers)}.gguf"} | options
        )

    return run


@pytest.fixture
def convert_lora(tmp_path):
    numbers = itertools.count()
    return lambda adapter, **options: portkit.convert_lora(
        adapter,
        outfile=tmp_path / f"lora/{next(numbers)}.gguf",
        **{"skip_checks": ["miniature"], "verify": False} | options,
    )


@pytest.fixture
def run(capsys, monkeypatch):
    """The command line in this process, which spares the start of a new worker."""
    monkeypatch.setattr(worker, "set_single_use", lambda: None)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["portkit", *map(str, arguments)])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return SimpleNamespace(code=stopped.value.code, **capsys.readouterr()._asdict())

    return command


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import file_download, hf_api

    with serving() as served:
        monkeypatch.setattr(constants, "ENDPOINT", served.url)
        template = served.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # before 1.0, file_download has a copy of its own
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(hf_api.api, "endpoint", served.url)
        monkeypatch.setattr(listing, "_listings", lambda: DiskCache(str(tmp_path / "listings")))
        monkeypatch.setattr("portkit.checkpoint.hub.client.FIRST_WAIT", 0.01)
        monkeypatch.setenv("HF_TOKEN", "reader")
        yield served


@pytest.fixture
def case(tmp_path):
    """Builds one of the reported cases."""
    return lambda name: reported.build(name, tmp_path / name)


@pytest.fixture(scope="session")
def good(tmp_path_factory):
    """A healthy tiny bf16 Llama. Read it only."""
    torch.manual_seed(0)
    folder = reported.save(tmp_path_factory.mktemp("good"), reported.tiny().bfloat16())
    edit_json(
        folder / "config.json", drop=["rope_parameters", "head_dim"], rope_theta=100000, transformers_version="4.42.3"
    )
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_p=0.9)
    return folder


@pytest.fixture
def llama(good, tmp_path):
    """A copy of the healthy Llama, to change."""
    return shutil.copytree(good, tmp_path / "llama")


@pytest.fixture(scope="session")
def good_gguf(good, tmp_path_factory):
    return portkit.convert(
        good, outtype="f32", verify=False, outfile=tmp_path_factory.mktemp("gguf") / "good.gguf"
    ).path


@pytest.fixture
def spoil(tmp_path):
    """A copy of a GGUF, changed in place by a function of gguf-py's reader."""

    def apply(gguf, edit):
        reader = read_gguf(path := shutil.copy(gguf, tmp_path / "damaged.gguf"), "r+")
        edit(reader)
        reader.data.flush()
        return path

    return apply


@pytest.fixture
def make_nemotron(good, tmp_path):
    return lambda kind, **overrides: nemotron.make(tmp_path / kind, kind, good, **overrides)


@pytest.fixture
def make_qwen(good, tmp_path):
    """Returns the checkpoint and its float twin."""

    def make(**options):
        qwen35.make(qwen35.Recipe(tmp_path / "qwen", **{"tokenizer": good} | options))
        return tmp_path / "qwen/model", tmp_path / "qwen/twin"

    return make


@pytest.fixture(scope="session")
def transformers_4_path():
    folder = ROOT / ".venv/transformers4"
    assert folder.is_dir(), "`make install` puts transformers 4.57.6 there"
    return str(folder)


@pytest.fixture
def transformers_4(transformers_4_path, monkeypatch):
    """From here on in the test, conversions run under transformers 4.57.6."""
    parked = []

    def switch():
        parked.extend(worker._idle)
        worker._idle[:] = _servers_with_4
        monkeypatch.setenv("PYTHONPATH", transformers_4_path)

    yield switch
    if os.environ.get("PYTHONPATH") == transformers_4_path:
        _servers_with_4[:], worker._idle[:] = worker._idle, parked


_servers_with_4 = []


def pytest_sessionfinish():
    worker._idle.extend(_servers_with_4)
