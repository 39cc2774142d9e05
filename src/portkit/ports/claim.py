"""`portkit claim`: the leaderboard's claim for a port."""

import re
from pathlib import Path
from typing import Any

from portkit.conversion.port import Port
from portkit.errors import ConversionError, format_size
from portkit.events import Reporter
from portkit.ports.lock import Lock, staleness
from portkit.system.text import parse_object, read_text

UNSTATED = ("", "other", "unknown")
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{1,63}")
CENTRAL, IDENTITIES = ".github/ci/benchmark_config.json", "data/model-port-identities.json"
MOST_FILES, MOST_BYTES = 500, 50 * 10**6


def claim(
    port: Port, benchmark_config: Path | None, reporter: Reporter, identities: Path | None = None
) -> dict[str, Any]:
    source, faults = port.settings.source, []
    if source is None:
        raise ConversionError(
            f"{port.name} has no [source] in port.toml, and a claim needs its repo, revision and license."
        )
    if source.license.strip().lower() in UNSTATED:
        faults.append(
            f"source.license in port.toml is {source.license!r}. Name the licence that {source.repo} is under."
        )
    if not port.recipe.is_file():
        faults.append(f"{port.recipe} doesn't exist. Write the recipe.")
    if port.lock_path.exists():
        faults += [f"{reason}. Lock it again." for reason in staleness(port, Lock.read(port.lock_path))]
    if not NAME.fullmatch(port.name):
        faults.append(
            f"The name {port.name} must be 2 to 64 of a-z, 0-9, _ and -, with no sign first. Rename its folder."
        )
    faults += _folder_faults(port.folder)
    config, identity = CENTRAL, port.settings.family
    pinned = {"repo": source.repo, "revision": source.revision, "license": source.license}
    if benchmark_config:
        models = parse_object(read_text(benchmark_config), str(benchmark_config)).get("models")
        if not isinstance(models, dict) or not isinstance(models.get(port.name), dict):
            faults.append(f"{benchmark_config} has no entry {port.name} under `models`. Add it.")
        elif not isinstance(config := models[port.name].get("config") or CENTRAL, str):
            faults.append(f"In {benchmark_config}, the `config` of {port.name} must be a path. Mend it.")
        beside = benchmark_config.resolve().parent.parent.parent / IDENTITIES
        identities = identities or (beside if beside.is_file() else None)
    if identities:
        identity = _identity(port.name, pinned, identities, faults) or identity
    if faults:
        raise ConversionError("\n".join(faults))
    if not port.lock_path.exists():
        reporter.warn(
            f"{port.name} is not locked: it has not been proven on its real weights, and has no oracle or hash."
        )
    if not benchmark_config:
        reporter.warn(
            f"benchmark_config is right only if the port's entry has no `config`. Give --benchmark-config {CENTRAL}."
        )
    if not identities:
        reporter.warn(f"identity_id is the port's family, and wasn't checked. Give --identities {IDENTITIES}.")
    return {
        "schema_version": 1,
        "track": "most_models_ported",
        "benchmark_model": port.name,
        "identity_id": identity,
        "source": pinned,
        "implementation_paths": [f"ported_models/{port.name}"],
        "benchmark_config": config,
        "recipe": f"ported_models/{port.name}/RECIPE.md",
    }


def _folder_faults(folder: Path) -> list[str]:
    paths = [path for path in folder.rglob("*") if not {"__pycache__", ".git"} & {*path.relative_to(folder).parts}]
    if odd := [path for path in paths if path.is_symlink() or not (path.is_file() or path.is_dir())]:
        return [f"{odd[0]} is not a regular file, and a port's folder may hold no others. Replace or remove it."]
    sizes = [path.stat().st_size for path in paths if path.is_file()]
    too_much = f"{folder} holds more than {MOST_FILES} files or {format_size(MOST_BYTES)}. Move some out."
    return [too_much] * (len(sizes) > MOST_FILES or sum(sizes) > MOST_BYTES)


def _identity(name: str, source: dict[str, str], path: Path, faults: list[str]) -> str | None:
    """The eligible one that lists this model."""
    entries = parse_object(read_text(path), str(path)).get("identities")
    for entry in entries if isinstance(entries, list) else ():
        match entry:
            case {"identity_id": str(identity), "eligible": True, "benchmark_models": [*models]} if name in models:
                if (canonical := entry.get("canonical_source")) != source:
                    faults.append(f"The identity {identity} has the source {canonical}. Put that in port.toml.")
                return identity
    faults.append(f"No eligible identity in {path} lists {name}. The leaderboard's organisers have to add one.")
    return None
