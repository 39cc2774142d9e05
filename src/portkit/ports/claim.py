"""`portkit claim`: the leaderboard's claim for a port."""

from pathlib import Path
from typing import Any

from portkit.errors import ConversionError
from portkit.events import Reporter
from portkit.intake.port import Port
from portkit.ports.lock import Lock, staleness
from portkit.system.text import parse_object, read_text

UNSTATED = ("", "other", "unknown")


def claim(port: Port, benchmark_config: Path | None, reporter: Reporter) -> dict[str, Any]:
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
    if benchmark_config:
        models = parse_object(read_text(benchmark_config), str(benchmark_config)).get("models")
        if not isinstance(models, dict) or port.name not in models:
            faults.append(f"{benchmark_config} has no entry {port.name} under `models`. Add it.")
    if faults:
        raise ConversionError("\n".join(faults))
    if not port.lock_path.exists():
        reporter.warn(
            f"{port.name} is not locked: it has not been proven on its real weights, and has no oracle or hash."
        )
    return {
        "schema_version": 1,
        "track": "most_models_ported",
        "benchmark_model": port.name,
        "identity_id": port.settings.family,
        "source": {"repo": source.repo, "revision": source.revision, "license": source.license},
        "implementation_paths": [f"ported_models/{port.name}"],
        "benchmark_config": ".github/ci/benchmark_config.json",
        "recipe": f"ported_models/{port.name}/RECIPE.md",
    }
