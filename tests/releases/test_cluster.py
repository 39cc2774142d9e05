"""On a real cluster of two nodes, on loopback."""

import shutil
import threading
import time
from contextlib import suppress

import psutil
import pytest

import portkit
from portkit.releases import cluster
from portkit.system.workspace import ALIVE
from tests.support import cli

pytestmark = pytest.mark.sweep
OPTIONS = dict(types="q8_0,q4_0", skip_checks=["miniature"])


@pytest.fixture
def two_nodes():
    with cluster.loopback_only():
        from ray.cluster_utils import Cluster

        nodes = Cluster(shutdown_at_exit=False, enable_token_auth=False)
        for _ in range(2):
            nodes.add_node(num_cpus=1, include_dashboard=False, object_store_memory=2**27)
        nodes.wait_for_nodes()
        yield nodes.address
        nodes.shutdown()


def contents(folder):
    """A killed job's workspace that is still empty stays until a later run, which can tell it from a starting one's."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ALIVE)
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_the_bytes_are_the_same_though_a_worker_is_killed(two_nodes, good, tmp_path):
    targets, killed = [shutil.copytree(good, tmp_path / name) for name in "ab"], []

    def kill_one():
        while not killed and not time.sleep(0.05):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if (
                        not killed
                        and "ray::_run_on_node" in " ".join(process.cmdline())
                        and any(tmp_path.glob("ray/*/.*/*.part"))
                    ):
                        killed.append(process.kill())

    threading.Thread(target=kill_one, daemon=True).start()
    results = portkit.release(*targets, outdir=tmp_path / "ray", ray=two_nodes, **OPTIONS)
    assert killed and not any(each.failed for each in results)
    portkit.release(*targets, outdir=tmp_path / "here", **OPTIONS)
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")


def test_a_node_that_doesnt_share_a_file_is_named(two_nodes, tmp_path):
    (own := tmp_path / "own").touch()
    with (
        own.open() as file,
        cluster.connect(two_nodes) as executor,
        pytest.raises(portkit.InputError, match="doesn't see"),
    ):
        executor.require_shared(tmp_path, [type(own)(f"/proc/self/fd/{file.fileno()}")])


def test_a_local_cluster(good, tmp_path):
    done = cli("release", good, "--types", "q8_0", "--outdir", tmp_path, "--ray", "local")
    assert done.returncode == 0 and len(list(tmp_path.glob("*.gguf"))) == 1, done.stderr


def test_a_job_starts_only_the_threads_that_it_reserved(two_nodes, good, tmp_path):
    seen, finished = set(), threading.Event()

    def watch():
        while not finished.wait(0.05):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if (
                        "portkit.system.worker" in " ".join(process.cmdline())
                        and "ray::" in process.parent().cmdline()[0]
                    ):
                        seen.add(process.environ().get("PORTKIT_THREADS"))

    threading.Thread(target=watch, daemon=True).start()
    portkit.release(good, outdir=tmp_path, ray=two_nodes, **OPTIONS)
    finished.set()
    assert seen == {"1"}
