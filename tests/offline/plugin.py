"""`pytest -p tests.offline.plugin`: empty caches, and a failure for any test that tries the network or the runtime."""

import gc
import importlib
import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest

HERE = str(Path(__file__).parent)
scratch = tempfile.TemporaryDirectory(prefix="portkit-offline-")
LOG = Path(scratch.name, "attempts")
LOG.touch()

# Before conftest.py imports the libraries that read these. An offline switch or a local proxy would hide an attempt.
for name in list(os.environ):
    if name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_ENDPOINT") or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ.update(
    PORTKIT_CACHE=f"{scratch.name}/portkit",
    HF_HOME=f"{scratch.name}/huggingface",
    HF_HUB_CACHE=f"{scratch.name}/huggingface/hub",
    GIT_ALLOW_PROTOCOL="file",
    OFFLINE_GUARD_LOG=str(LOG),
    PYTHONPATH=os.pathsep.join(filter(None, [HERE, os.environ.get("PYTHONPATH")])),
)
sys.path.append(HERE)
importlib.import_module("offline_guard")
warming = []


def pytest_load_initial_conftests(early_config):
    """Importing torch is half of a quick run, and pytest and the worker both do it. So they do it side by side."""
    if early_config.known_args_namespace.markexpr == "quick":
        from portkit.system.worker import Worker
        from portkit.upstream import sync, tree

        worker = Worker(sync.ensure_tree(tree.pin()))
        warming.append(threading.Thread(target=worker.run, args=[int], daemon=True))
        warming[0].start()
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
    for thread in warming:
        thread.join()


@pytest.fixture(autouse=True)
def stays_offline():
    yield
    attempts = dict.fromkeys(LOG.read_text("utf-8").splitlines())
    LOG.write_text("")
    if attempts:
        pytest.fail(f"A quick test may not {', or '.join(attempts)}.", pytrace=False)


def pytest_unconfigure():
    scratch.cleanup()
