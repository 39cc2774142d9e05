"""Generates a release's model card (README.md)."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from portkit.checkpoint import kind
from portkit.checks import CHECKS, PASSED
from portkit.errors import format_size
from portkit.releases.commands import running_section
from portkit.releases.license import licence_name
from portkit.releases.markdown import code_block, hub_link, link, plain, table
from portkit.releases.plan import label
from portkit.releases.record import CHART, Release, ReleaseEntry
from portkit.system.signing import signed
from portkit.verification.quality import CONTINUED

UPSTREAM_COMMITS = "https://github.com/ggml-org/llama.cpp/commit"
# By the largest mean KL of each.
VERDICTS = {0.002: "as good as the source", 0.01: "very close", 0.04: "small loss", 0.12: "noticeable loss"}
WORST_VERDICT = "large loss"
PIPELINE_TAGS = {
    kind.describe_kind(kind.GENERATION, [kind.VISION]): "image-text-to-text",
    kind.describe_kind(kind.GENERATION, [kind.AUDIO]): "audio-text-to-text",
    kind.EMBEDDING: "feature-extraction",
    kind.RERANKER: "text-ranking",
    kind.CLASSIFIER: "text-classification",
}


def model_card(
    base_model: str | None, fields: dict[str, Any], body: str, relation: str = "quantized", tags: Sequence[str] = ()
) -> str:
    """Return a signed model card, with front matter that lists it under its base model on the hub."""
    from huggingface_hub import ModelCard, ModelCardData

    lineage: dict[str, Any] = {"base_model": base_model, "base_model_relation": relation} if base_model else {}
    card = ModelCard(f"---\n{{}}\n---\n\n{body}")
    card.data = ModelCardData(library_name="gguf", tags=["gguf", "quantized", "portkit", *tags], **fields | lineage)
    return signed(str(card))


def readme(release: Release) -> str:
    commit = release.upstream_commit
    facts = [
        ["Parameters", f"{release.parameters:,}"],
        *[["Context length", f"{release.trained_context:,} tokens"]] * bool(release.trained_context),
        ["llama.cpp", f"[`{commit[:9]}`]({UPSTREAM_COMMITS}/{commit}) or later. An older build may not load it"],
    ]
    parts = [
        f"# {plain(release.name)} GGUF",
        _introduction(release),
        table(["Kind", release.kind], *facts),
        "## Files",
        *_files_section(release),
        "## Which file to choose",
        *_memory_section(release),
        "## Running it",
        *running_section(release),
        *(["## Prompt format", code_block(release.prompt_format, "text")] if release.prompt_format else []),
        "## What was proven",
        *_checks_section(release),
        "## Reproducing these files",
        f"With portkit at llama.cpp `{commit[:9]}`"
        + (", and the importance matrix from here:" if "--imatrix" in release.command else ":"),
        code_block(release.command),
        "Each manifest has the sha256 of its file and of the source's. An imatrix that is measured again, and the plan "
        "of a file that is fitted to a size, may differ between processors.",
        *_rounding_section(release),
    ]
    fields = {"pipeline_tag": PIPELINE_TAGS.get(release.kind, "text-generation")} | release.card
    tags = ["conversational"] * bool(release.prompt_format) + ["imatrix"] * bool(release.imatrix)
    relation = "finetune" if release.adapter else "quantized"
    return model_card(release.base_model, fields, "\n\n".join(parts) + "\n", relation, tags)


def _introduction(release: Release) -> str:
    source, adapter = release.source, release.adapter
    origin = (
        hub_link(release.base_model) if release.base_model else "its base model" if adapter else plain(release.name)
    )
    origin += f" at `{source.revision}`" if source.revision else ""
    if adapter:
        name = f"{hub_link(adapter.repo)} at `{adapter.revision}`" if adapter.repo else plain(release.name)
        origin = f"the adapter {name}, merged into {origin}"
    proof, no_proof = "each compared with its source before it was published", "**not all proven**, as listed below"
    licence = licence_name(release.card)
    sentences = [
        f"Quantizations of {origin}, for llama.cpp, {proof if release.is_proven else no_proof}.",
        f"The licence is {plain(licence)}." if licence else "The source's card names no licence.",
        *[f"The model that it was made from is under {plain(release.base_license or '')}."]
        * bool(release.base_license),
    ]
    return " ".join(sentences)


def _rounding_section(release: Release) -> list[str]:
    if not (types := [label(each.type) for each in release.files if each.rounding]):
        return []
    return [
        f"Rounded with GPTQ: {', '.join(types)}. Any llama.cpp runs such a file. Its bytes depend on the machine's "
        "arithmetic, so this command gives files of the same quality, and with other hashes."
    ]


def verdict(mean_kl: float) -> str:
    return next((words for most, words in VERDICTS.items() if mean_kl <= most), WORST_VERDICT)


def _loss(entry: ReleaseEntry) -> str:
    error = "" if entry.kl_standard_error is None else f" ± {entry.kl_standard_error:.2g}"
    return "" if entry.loss is None else f"{entry.loss:.3g}{error}"


def _files_section(release: Release) -> list[str]:
    measured = next((each for each in release.files if each.loss is not None), None)
    columns: dict[str, Callable[[ReleaseEntry], str]] = {
        "File": lambda each: ", ".join(link(output.file) for output in each.outputs),
        "Type": lambda each: label(each.type),
        "Size": lambda each: format_size(each.size),
        "Bits per weight": lambda each: f"{each.bits_per_weight:.2f}" if each.bits_per_weight else "",
        "Imatrix": lambda each: "yes" if each.uses_imatrix else "no",
        measured.measure if measured else "": _loss,
        "Top-1 agreement": lambda each: "" if each.top1_agreement is None else f"{each.top1_agreement:.1%}",
        "Equal continuations": lambda each: (
            f"{each.equal_continuations} of {each.continuations}" * bool(each.continuations)
        ),
        "Verdict": lambda each: "" if each.mean_kl is None else verdict(each.mean_kl),
    }
    columns = {title: cell for title, cell in columns.items() if any(map(cell, release.files))}
    parts = [table(list(columns), *([cell(each) for cell in columns.values()] for each in release.entries))]
    if measured:
        amount = f"{measured.positions:,} positions" if measured.positions else "a few hundred tokens"
        notes = [
            f"{measured.measure} is the distance from the source in transformers, in float32, and lower is better.",
            f"It is measured on {amount} that no calibration saw, so it ranks these files and is no benchmark.",
            *["After the ± comes its standard error."] * (measured.kl_standard_error is not None),
            *[f"A continuation is equal if all of its {CONTINUED} greedy tokens are the source's."]
            * bool(measured.continuations),
        ]
        parts += [f"![Quality against size]({CHART})", " ".join(notes)]
    return parts + ([f"The importance matrix is {link(release.imatrix.file)}."] if release.imatrix else [])


def _memory_section(release: Release) -> list[str]:
    """Return the table of which file to choose. It omits any file that is no better than a smaller one."""
    useful: list[ReleaseEntry] = []
    for each in reversed(release.files):
        if not useful or each.loss is None or useful[-1].loss is None or each.loss < useful[-1].loss:
            useful.append(each)
    if not all(each.memory_by_context for each in useful):
        return ["Take the largest that leaves room in your memory for the KV cache. That was not measured."]
    tower = release.projector.size if release.projector else 0
    headings = ["Type", *(f"`-c {each.context}`" for each in useful[0].memory_by_context)]
    rows = (
        [label(each.type), *(format_size(m.total + tower) for m in each.memory_by_context)] for each in useful[::-1]
    )
    return [
        "Take the first that fits in your free memory, at the context length that you need:",
        table(headings, *rows),
        "These are the weights, the KV cache and the compute buffers for one conversation, as llama.cpp counts them on "
        f"a CPU{', and the projector' * bool(tower)}. Give it that `-c`, or it takes the whole context length.",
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
