"""Generates a release's model card (README.md) and its Ollama Modelfile."""

import hashlib
import json
import re
from collections import defaultdict
from typing import Any
from urllib.parse import quote

from portkit.checks import CHECKS, PASSED
from portkit.errors import format_size
from portkit.releases.plan import label
from portkit.releases.record import CHART, Release, ReleaseEntry

SIGNATURE = "Written by portkit, which leaves this file alone once it is edited: "
OLLAMA_NAMES = {"repetition_penalty": "repeat_penalty"}


def signed(text: str, comment: str = "<!-- {} -->") -> str:
    return f"{text}\n{comment.format(SIGNATURE + hashlib.sha256(text.encode()).hexdigest()[:16])}\n"


def is_signed(data: bytes) -> bool:
    return SIGNATURE in data.decode(json.detect_encoding(data), "replace")


def is_edited(data: bytes) -> bool:
    """Return whether this is a card or a Modelfile that portkit wrote and someone then changed."""
    return is_signed(data) and not is_ours(data)


def is_ours(data: bytes) -> bool:
    """Return whether this is a card or a Modelfile that is unchanged since portkit wrote it."""
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").rstrip("\n")
    body, _, last = text.rpartition("\n")
    return SIGNATURE + hashlib.sha256(body.encode()).hexdigest()[:16] in last


def plain(text: str) -> str:
    """Escape text so that Markdown shows it literally, on one line."""
    text = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return re.sub(r"[&<>\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda match: f"&#{ord(match[0])};", text)


def _code_block(command: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}sh\n{command}\n{fence}"


def _table(*rows: list[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _link(name: str) -> str:
    return f"[{plain(name)}]({quote(name)})"


def model_card(base_model: str | None, inherited: dict[str, Any], body: str) -> str:
    """Return a signed model card, with front matter that lists it among the base model's quantizations on the hub."""
    from huggingface_hub import ModelCard, ModelCardData

    relation: dict[str, Any] = {"base_model": base_model, "base_model_relation": "quantized"} if base_model else {}
    card = ModelCard(f"---\n{{}}\n---\n\n{body}")
    card.data = ModelCardData(library_name="gguf", tags=["gguf", "quantized", "portkit"], **inherited | relation)
    return signed(str(card))


def readme(release: Release) -> str:
    source, base = release.source, release.base_model
    origin = f"[{plain(base)}](https://huggingface.co/{quote(base)})" if base else plain(release.name)
    at = f" at `{source.revision}`" if source.revision else ""
    licence = release.card.get("license_name") or release.card.get("license")
    terms = f"The source's licence applies: {plain(licence if isinstance(licence, str) else ', '.join(licence or ()))}."
    proof, no_proof = "each compared with its source before it was published", "**not all proven**, as listed below"
    parts = [
        f"# {plain(release.name)} GGUF",
        f"Quantizations of {origin}{at}, for llama.cpp, {proof if release.is_proven else no_proof}. "
        + (terms if licence else "The source's card names no licence."),
        "## Files",
        *_files_section(release),
        "## Which file to choose",
        *_advice_section(release),
        "## Running it",
        _code_block(release.run),
        *map(plain, release.notes),
        *(["In Ollama, from the folder with the `Modelfile`:", _ollama(release)] if modelfile(release) else []),
        "## What was proven",
        *_checks_section(release),
        "## Reproducing these files",
        f"With portkit at llama.cpp `{release.upstream_commit[:9]}`"
        + (", and the importance matrix from here:" if "--imatrix" in release.command else ":"),
        _code_block(release.command),
        "Each manifest has the sha256 of its file and of the source's. An imatrix that is measured again, and the plan "
        "of a file that is fitted to a size, may differ between processors.",
        *_rounding_section(release),
    ]
    return model_card(base, release.card, "\n\n".join(parts) + "\n")


def _rounding_section(release: Release) -> list[str]:
    if not (types := [label(each.type) for each in release.files if each.rounding]):
        return []
    return [
        f"Rounded with GPTQ: {', '.join(types)}. Any llama.cpp runs such a file. Its bytes depend on the machine's "
        "arithmetic, so this command gives files of the same quality, and with other hashes."
    ]


def _ollama(release: Release) -> str:
    name = re.sub(r"[^a-z0-9.]+", "-", release.name.lower()).strip("-.") or "model"
    return _code_block(f"ollama create {name} -f Modelfile\nollama run {name}")


def _files_section(release: Release) -> list[str]:
    measured = next((each for each in release.files if each.loss is not None), None)
    has_top = any(each.top1_agreement is not None for each in release.files)

    def row(each: ReleaseEntry) -> list[str]:
        figures = ["" if each.loss is None else f"{each.loss:.3g}"] * bool(measured)
        figures += ["" if each.top1_agreement is None else f"{each.top1_agreement:.1%}"] * has_top
        return [
            ", ".join(_link(output.file) for output in each.outputs),
            label(each.type),
            format_size(each.size),
            *figures,
        ]

    headings = ["File", "Type", "Size", *([measured.measure] if measured else []), *["Top-1 agreement"] * has_top]
    parts = [_table(headings, *map(row, [*release.files, *filter(None, [release.projector])]))]
    if measured:
        parts += [f"![Quality against size]({CHART})"]
        parts += [
            f"{measured.measure} is the distance from the source in transformers, in float32, and lower is better. "
            "It is measured on a few hundred tokens, so it ranks these files and is no benchmark."
        ]
    return parts + ([f"The importance matrix is {_link(release.imatrix.file)}."] if release.imatrix else [])


def _advice_section(release: Release) -> list[str]:
    """Return the table of which file to choose. It omits any file that is no better than a smaller one."""
    useful: list[ReleaseEntry] = []
    for each in reversed(release.files):
        if not useful or each.loss is None or useful[-1].loss is None or each.loss < useful[-1].loss:
            useful.append(each)
    return [
        _table(["Free memory", "Take"], *([format_size(each.memory), label(each.type)] for each in reversed(useful))),
        f"Take the first that fits. These are estimates for a context of {release.context:,} tokens.",
    ]


def _checks_section(release: Release) -> list[str]:
    entries, others = [*release.files, *filter(None, [release.projector])], defaultdict(list)
    for entry in entries:
        for name, verdict in entry.checks.items():
            if verdict.result != PASSED:
                others[name, verdict.result, verdict.reason].append(label(entry.type))
    passed = {name for entry in entries for name in entry.checks} - {name for name, _, _ in others}
    proven = [f"- `{name}`: {each.meaning}" for name, each in CHECKS.items() if each.on_card and name in passed]
    unproven = [
        f"- `{name}`, {result} ({', '.join(types)}): {plain(why)}" for (name, result, why), types in others.items()
    ]
    unproven.append("- They were run on a CPU, in llama.cpp alone, and on no task's benchmark.")
    return [
        *(["In each file:", "\n".join(proven)] if proven else []),
        "Not proven, or only in part:",
        "\n".join(unproven),
    ]


def modelfile(release: Release) -> str | None:
    """Return Ollama's Modelfile, if any. It has no escapes, so stops that need one are left to the GGUF's metadata."""
    unsplit = [each for each in release.files if len(each.outputs) == 1]  # Ollama imports no shards
    if not unsplit or not release.runs_in_ollama:
        return None
    chosen = next((each for each in unsplit if each.type == release.recommended), unsplit[0])
    lines = [f"FROM ./{each.outputs[0].file}" for each in (chosen, *filter(None, [release.projector]))]
    lines += [f'PARAMETER stop "{stop}"' for stop in release.stops if stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {OLLAMA_NAMES.get(key, key)} {value}" for key, value in release.sampling.items()]
    return signed("\n".join(lines) + "\n", "# {}")
