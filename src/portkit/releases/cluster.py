"""Runs a release's jobs on Ray, which schedules them, reserves their memory, and retries those that are killed."""

import importlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from portkit.errors import ConversionError, InputError, Killed, first_line, list_some
from portkit.releases import jobs
from portkit.releases.executors import Executor, Progress
from portkit.releases.jobs import JobResult, ReleaseJob
from portkit.system.fingerprint import code_hash
from portkit.system.machine import THREADS, library_versions
from portkit.system.private_apis import ray_without_dashboard
from portkit.system.workspace import workspace

LOCAL = "local"
RETRIES, MAX_CORES, TIMEOUT_SECONDS = 3, 8, 120
# Despite its name, the second variable also works on Linux. It is the only way to keep Ray on loopback.
PRIVATE_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def _import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise InputError("--ray needs Ray. Run `pip install ray`, or install portkit with its extra `ray`.") from error


@contextmanager
def loopback_only() -> Iterator[Any]:
    """Yield the `ray` module, configured so that a cluster started in the block contacts no other machine."""
    before = {name: os.environ[name] for name in PRIVATE_ENV if name in os.environ}
    os.environ.update(PRIVATE_ENV)
    try:
        ray = _import_ray()
        with ray_without_dashboard():
            yield ray
    finally:
        for name in PRIVATE_ENV:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def connect(address: str) -> Iterator[Executor]:
    init_args: dict[str, Any] = {"address": address, "log_to_driver": False, "logging_level": logging.ERROR}
    with loopback_only() if address == LOCAL else nullcontext(_import_ray()) as ray:
        if ray.is_initialized():  # the caller opened this connection, so leave it open
            yield Cluster(ray)
            return
        try:
            ray.init(
                **init_args | ({"include_dashboard": False, "object_store_memory": 2**28} if address == LOCAL else {})
            )
        except Exception as error:
            raise ConversionError(
                f"Ray can't be reached at {address}: {first_line(error)} Try `ray status`, or --ray local."
            ) from error
        try:
            yield Cluster(ray)
        finally:
            ray.shutdown()


def _versions() -> dict[str, str]:
    versions = library_versions()
    return versions | {"portkit": f"{versions['portkit']} with the code {code_hash()[:12]}"}


def _run_on_node(cores: int, job: ReleaseJob) -> JobResult:
    """Run a job on a node, with no more threads than the cores that Ray has reserved for it."""
    os.environ.update(dict.fromkeys((THREADS, "OMP_NUM_THREADS"), str(cores)))
    return jobs.run(job)


def _node_problems(versions: dict[str, str], folder: Path, sizes: dict[Path, int]) -> list[str]:
    """Return what stops this node from running jobs: wrong versions, no write access, or missing inputs."""
    local = _versions()
    problems = [
        f"has {name} {local.get(name)}, not {versions[name]}" for name in versions if local.get(name) != versions[name]
    ]
    problems += [f"can't write to {folder.parent}"] * (not os.access(folder, os.W_OK))
    return problems + [
        f"doesn't see {path}" for path, size in sizes.items() if not path.is_file() or path.stat().st_size != size
    ]


class Cluster(Executor):
    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self.nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not self.nodes:
            raise ConversionError("The Ray cluster has no node with a CPU to spare. Start one, and run it again.")

    def require_shared(self, writable: Path, readable: Sequence[Path]) -> None:
        affinity = importlib.import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        versions = {name: version for name, version in _versions().items() if name in ("portkit", "transformers")}
        sizes, check = {path: path.stat().st_size for path in readable}, self.ray.remote(num_cpus=0)(_node_problems)
        with workspace(writable) as folder:  # a new folder is visible to a node only if the path is really shared
            checks = (check.options(scheduling_strategy=affinity(node["NodeID"], soft=False)) for node in self.nodes)
            for node, answer in zip(self.nodes, [each.remote(versions, folder, sizes) for each in checks], strict=True):
                try:
                    problems = self.ray.get(answer, timeout=TIMEOUT_SECONDS)
                except self.ray.exceptions.RayError as error:
                    problems = [f"can't run portkit ({first_line(getattr(error, 'cause', error))})"]
                if problems:
                    raise InputError(
                        f"The node {node['NodeManagerAddress']} {list_some(problems, 2, ', and ')}. Every node needs "
                        "the same portkit, and must share --outdir and the source (for a hub id, HF_HOME) under the "
                        "same paths."
                    )

    def map(self, work: Sequence[ReleaseJob], progress: Progress) -> Iterator[tuple[ReleaseJob, JobResult]]:
        # No job asks for more than the largest node has, or it would wait for ever.
        largest = max((node["Resources"] for node in self.nodes), key=lambda each: each.get("memory", 0))
        cores = min(MAX_CORES, *(node["Resources"]["CPU"] for node in self.nodes))
        run = self.ray.remote(num_cpus=cores, max_retries=RETRIES, retry_exceptions=[Killed])(_run_on_node)
        memory, threads = largest.get("memory", 0), max(1, int(cores))
        waiting = {run.options(memory=int(min(job.memory, memory))).remote(threads, job): job for job in work}
        while waiting:
            progress.step(f"Waiting for Ray. Jobs left in this round: {len(waiting)}")
            (finished,), _ = self.ray.wait(list(waiting))
            job = waiting.pop(finished)
            try:
                outcome = self.ray.get(finished)
            except self.ray.exceptions.RayError as error:
                outcome = JobResult.of(job, getattr(error, "cause", error))
            yield job, outcome
