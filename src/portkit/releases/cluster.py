"""Runs a release's jobs on Ray, which places them, sets their memory aside, and runs them again after a death."""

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
RETRIES, MOST_CORES, SECONDS_TO_ANSWER = 3, 8, 120
# The second is the only switch that keeps Ray on loopback, on Linux too.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def _ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise InputError("--ray needs Ray. Run `pip install ray`, or install portkit with its extra `ray`.") from error


@contextmanager
def privately() -> Iterator[Any]:
    """Yield Ray, set up so that a cluster that starts in the block talks to nobody else."""
    before = {name: os.environ[name] for name in PRIVATE if name in os.environ}
    os.environ.update(PRIVATE)
    try:
        ray = _ray()
        with ray_without_dashboard():
            yield ray
    finally:
        for name in PRIVATE:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def joined(address: str) -> Iterator[Executor]:
    quietly: dict[str, Any] = {"address": address, "log_to_driver": False, "logging_level": logging.ERROR}
    with privately() if address == LOCAL else nullcontext(_ray()) as ray:
        if ray.is_initialized():  # by the caller, whose connection it stays
            yield Cluster(ray)
            return
        try:
            ray.init(
                **quietly | ({"include_dashboard": False, "object_store_memory": 2**28} if address == LOCAL else {})
            )
        except Exception as error:
            raise ConversionError(
                f"Ray can't be reached at {address}: {first_line(error)} Try `ray status`, or --ray local."
            ) from error
        try:
            yield Cluster(ray)
        finally:
            ray.shutdown()


def _installation() -> dict[str, str]:
    versions = library_versions()
    return versions | {"portkit": f"{versions['portkit']} with the code {code_hash()[:12]}"}


def _run_on(cores: int, job: ReleaseJob) -> JobResult:
    """Run a job on a node, with no more threads than the cores that Ray has set aside for it."""
    os.environ.update(dict.fromkeys((THREADS, "OMP_NUM_THREADS"), str(cores)))
    return jobs.run(job)


def _lacking(versions: dict[str, str], folder: Path, sizes: dict[Path, int]) -> list[str]:
    """On a node."""
    found = _installation()
    faults = [
        f"has {name} {found.get(name)}, not {versions[name]}" for name in versions if found.get(name) != versions[name]
    ]
    faults += [f"can't write to {folder.parent}"] * (not os.access(folder, os.W_OK))
    return faults + [
        f"doesn't see {path}" for path, size in sizes.items() if not path.is_file() or path.stat().st_size != size
    ]


class Cluster(Executor):
    def __init__(self, ray: Any) -> None:
        self.ray = ray
        self.nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not self.nodes:
            raise ConversionError("The Ray cluster has no node with a CPU to spare. Start one, and run it again.")

    def require_shared(self, writable: Path, readable: Sequence[Path]) -> None:
        pinned = importlib.import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        versions = {name: version for name, version in _installation().items() if name in ("portkit", "transformers")}
        sizes, ask = {path: path.stat().st_size for path in readable}, self.ray.remote(num_cpus=0)(_lacking)
        with workspace(writable) as folder:  # a new name, which a node's own folder of that path wouldn't have
            places = (ask.options(scheduling_strategy=pinned(node["NodeID"], soft=False)) for node in self.nodes)
            for node, answer in zip(self.nodes, [each.remote(versions, folder, sizes) for each in places], strict=True):
                try:
                    faults = self.ray.get(answer, timeout=SECONDS_TO_ANSWER)
                except self.ray.exceptions.RayError as error:
                    faults = [f"can't run portkit ({first_line(getattr(error, 'cause', error))})"]
                if faults:
                    raise InputError(
                        f"The node {node['NodeManagerAddress']} {list_some(faults, 2, ', and ')}. Every node needs "
                        "the same portkit, and must share --outdir and the source (for a hub id, HF_HOME) under the "
                        "same paths."
                    )

    def map(self, work: Sequence[ReleaseJob], progress: Progress) -> Iterator[tuple[ReleaseJob, JobResult]]:
        # No job asks for more than the largest node has, or it would wait for ever.
        largest = max((node["Resources"] for node in self.nodes), key=lambda each: each.get("memory", 0))
        cores = min(MOST_CORES, *(node["Resources"]["CPU"] for node in self.nodes))
        run = self.ray.remote(num_cpus=cores, max_retries=RETRIES, retry_exceptions=[Killed])(_run_on)
        memory, threads = largest.get("memory", 0), max(1, int(cores))
        waiting = {run.options(memory=int(min(job.memory, memory))).remote(threads, job): job for job in work}
        while waiting:
            progress.step(f"Waiting for Ray. Jobs left in this round: {len(waiting)}")
            (ended,), _ = self.ray.wait(list(waiting))
            job = waiting.pop(ended)
            try:
                outcome = self.ray.get(ended)
            except self.ray.exceptions.RayError as error:
                outcome = JobResult.of(job, getattr(error, "cause", error))
            yield job, outcome
