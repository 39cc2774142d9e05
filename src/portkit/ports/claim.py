"""Implements `portkit claim`: checks a port against the leaderboard's rules, and builds its claim JSON."""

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
MAX_FILES, MAX_BYTES = 500, 50 * 10**6


def claim(
    port: Port, benchmark_config: Path | None, reporter: Reporter, identities: Path | None = None
) -> dict[str, Any]:
    source, problems = port.settings.source, []
    if source is None:
        raise ConversionError(
            f"{port.name} has no [source] in port.toml, and a claim needs its repo, revision and license."
        )
    if source.license.strip().lower() in UNSTATED:
        problems.append(
            f"source.license in port.toml is {source.license!r}. Name the licence that {source.repo} is under."
        )
    if not port.recipe.is_file():
        problems.append(f"{port.recipe} doesn't exist. Write the recipe.")
    if port.lock_path.exists():
        problems += [f"{reason}. Lock it again." for reason in staleness(port, Lock.read(port.lock_path))]
    if not NAME.fullmatch(port.name):
        problems.append(
            f"The name {port.name} must be 2 to 64 of a-z, 0-9, _ and -, and not start with _ or -. Rename its folder."
        )
    problems += _folder_problems(port.folder)
    config, identity = CENTRAL, port.settings.family
    pinned = {"repo": source.repo, "revision": source.revision, "license": source.license}
    if benchmark_config:
        models = parse_object(read_text(benchmark_config), str(benchmark_config)).get("models")
        if not isinstance(models, dict) or not isinstance(models.get(port.name), dict):
            problems.append(f"{benchmark_config} has no entry {port.name} under `models`. Add it.")
        elif not isinstance(config := models[port.name].get("config") or CENTRAL, str):
            problems.append(f"In {benchmark_config}, the `config` of {port.name} must be a path. Fix it.")
        default_identities = benchmark_config.resolve().parent.parent.parent / IDENTITIES
        identities = identities or (default_identities if default_identities.is_file() else None)
    if identities:
        identity = _find_identity(port.name, pinned, identities, problems) or identity
    if problems:
        raise ConversionError("\n".join(problems))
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


def _folder_problems(folder: Path) -> list[str]:
    paths = [path for path in folder.rglob("*") if not {"__pycache__", ".git"} & {*path.relative_to(folder).parts}]
    if irregular := [path for path in paths if path.is_symlink() or not (path.is_file() or path.is_dir())]:
        return [f"{irregular[0]} is not a regular file, and a port's folder may hold no others. Replace or remove it."]
    sizes = [path.stat().st_size for path in paths if path.is_file()]
    too_much = f"{folder} holds more than {MAX_FILES} files or {format_size(MAX_BYTES)}. Move some out."
    return [too_much] * (len(sizes) > MAX_FILES or sum(sizes) > MAX_BYTES)


def _find_identity(name: str, source: dict[str, str], path: Path, problems: list[str]) -> str | None:
    """Return the id of the eligible identity that lists this model, and append any problems to `problems`."""
    entries = parse_object(read_text(path), str(path)).get("identities")
    for entry in entries if isinstance(entries, list) else ():
        match entry:
            case {"identity_id": str(identity), "eligible": True, "benchmark_models": [*models]} if name in models:
                if (canonical := entry.get("canonical_source")) != source:
                    problems.append(f"The identity {identity} has the source {canonical}. Put that in port.toml.")
                return identity
    problems.append(f"No eligible identity in {path} lists {name}. The leaderboard's organisers have to add one.")
    return None
