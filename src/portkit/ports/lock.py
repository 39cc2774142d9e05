"""Defines port.lock, which records every input of a port's output and the measurements taken on it."""

import re

from pydantic import ConfigDict

from portkit.conversion.locked import LockedRecipe
from portkit.conversion.manifest import OutputFile, Quantizer
from portkit.conversion.port import Port
from portkit.errors import InputError
from portkit.options import Options
from portkit.stored import Commit, Record, Sha256
from portkit.upstream.tree import pin

RECIPE_BLOCK = re.compile(r"(?<=<!-- lock -->\n).*?(?=<!-- /lock -->)", re.DOTALL)


class Measured(Record):
    """One type's measurements. A model without logits has only `figure`, and `max_kl`, which sets its threshold."""

    outtype: str
    mean_kl: float | None = None
    max_kl: float
    top1_agreement: float | None = None
    perplexity: float | None = None
    source_perplexity: float | None = None
    figure: str | None = None

    @property
    def summary(self) -> str:
        return self.figure or f"mean KL {self.mean_kl:.1e}"


class Lock(LockedRecipe):
    model_config = ConfigDict(extra="forbid")

    upstream_commit: Commit
    quantizer: Quantizer | None = None
    patches: list[str]
    libraries: dict[str, str]
    output: OutputFile
    projector: OutputFile | None = None
    oracle_sha256: Sha256
    measured: list[Measured]
    metadata: dict[str, Sha256]
    tensors: dict[str, Sha256]


def read_lock(port: Port) -> Lock:
    if not port.lock_path.exists():
        raise InputError(f"{port.name} is not locked. Someone with its weights has to run `portkit lock` on it first.")
    return Lock.read(port.lock_path)


def staleness(port: Port, lock: Lock) -> list[str]:
    """Return the ways in which port.toml has changed since the port was locked."""
    source, reasons = port.settings.source, []
    if source and lock.source.repo and (source.repo, source.revision) != (lock.source.repo, lock.source.revision):
        reasons.append(
            f"port.toml names {source.repo}@{source.revision}, and the lock {lock.source.repo}@{lock.source.revision}"
        )
    if source and lock.source.repo and (source.subfolder or None) != lock.source.subfolder:
        reasons.append(f"port.toml has the subfolder {source.subfolder}, and the lock {lock.source.subfolder}")
    if port.settings.outtype.lower() != lock.outtype:
        reasons.append(f"port.toml has outtype {port.settings.outtype}, and the lock {lock.outtype}")
    if (flags := list(port.guided(Options()).calibration_flags)) != lock.calibration_flags:
        reasons.append(f"port.toml calibrates with {flags}, and the lock with {lock.calibration_flags}")
    if (flags := list(port.guided(Options()).type_flags)) != lock.type_flags:
        reasons.append(f"port.toml gives the tensors' types as {flags}, and the lock as {lock.type_flags}")
    return reasons


def evidence(port: Port) -> str:
    """Describe in a few words how well a port has been verified."""
    if not port.lock_path.exists():
        if port.settings.source:
            return "unlocked: not run on its real weights; someone who has them must run `portkit lock`"
        return "unlocked: takes your checkpoint; not run on real weights"
    lock = Lock.read(port.lock_path)
    if staleness(port, lock):
        return "stale: port.toml changed since it was locked"
    where = "real weights" if lock.source.repo else "local files"
    commit = "" if lock.upstream_commit == pin() else f", at llama.cpp {lock.upstream_commit[:9]} and not the pin"
    return f"locked on {where}: {lock.measured[0].summary} at {lock.measured[0].outtype}{commit}"


def recipe_block(lock: Lock) -> str:
    """Return the section of RECIPE.md that `portkit lock` keeps in sync with the lock."""
    rows = [["Type", "Mean KL", "Threshold", "Top-1 agreement", "Perplexity", "Source's perplexity"], ["---"] * 6]
    if lock.measured[0].figure:
        rows = [["Type", "Agreement"], ["---"] * 2, *([m.outtype, m.summary] for m in lock.measured)]
    for m in (each for each in lock.measured if not each.figure):
        figures = (f"{m.mean_kl:.1e}", f"{m.max_kl:g}", f"{m.top1_agreement:.1%}", m.perplexity, m.source_perplexity)
        rows.append([m.outtype, *map(str, figures)])
    return (
        f"`{lock.output.file}` has {lock.output.size:,} bytes and the sha256\n`{lock.output.sha256}`,\n"
        f"at llama.cpp `{lock.upstream_commit[:9]}`. Against transformers {lock.libraries.get('transformers')} "
        "in float32, on portkit's corpus:\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    )
