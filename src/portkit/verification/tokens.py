"""The tokens check: the real runtime's ids, BOS, stop tokens and chat templates against what is expected."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from portkit.errors import ConversionError, some
from portkit.findings import FAILED, LIMITED, NOT_RUN, PASSED
from portkit.gguf_file.header import Header
from portkit.tokenization.vocabulary import Vocabulary
from portkit.upstream.runtime import Runtime, load_failure
from portkit.verification.expectations import merges_of
from portkit.verification.oracle import Probe, Tokens, digest
from portkit.verification.report import Check

STOP_SLOTS = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
class Specials:
    """As the runtime itself reports them."""

    bos: int | None
    eos: int | None
    stops: frozenset[int]


def tokenize(runtime: Runtime, gguf: Path, text: str, scratch: Path, *flags: str) -> list[int]:
    (scratch / "probe").write_bytes(text.encode())
    arguments = ["-m", str(gguf), "-f", str(scratch / "probe"), "--ids", "--no-escape", *flags]
    code, log = runtime.run(
        "llama-tokenize", *arguments, stdout=scratch / "ids", whole=lambda code, log: not code or "could not" in log
    )
    listed = re.search(r"^\[[\d, ]*\]$", (scratch / "ids").read_text(errors="replace"), re.MULTILINE)
    if code or not listed:
        raise ConversionError(f"llama-tokenize failed: {load_failure(log)}", log)
    return list(json.loads(listed[0]))


def specials(runtime: Runtime, gguf: Path, scratch: Path) -> Specials:
    bare, wrapped = tokenize(runtime, gguf, "a", scratch, "--no-bos"), tokenize(runtime, gguf, "a", scratch)
    last_line = "max token length"
    for flags in (["-v"], []):  # older builds have no -v, and say it all anyway
        _, log = runtime.run("llama-tokenize", "-m", gguf, "--stdin", *flags, hold_until=last_line)
        if last_line in log:
            break
    eos = re.search(r"EOS token += (\d+)", log)
    stops = frozenset(map(int, re.findall(r"EOG token += (\d+)", log)))
    return Specials(wrapped[0] if wrapped[: len(bare)] != bare else None, int(eos[1]) if eos else None, stops)


def check_tokens(
    runtime: Runtime,
    gguf: Path,
    header: Header,
    found: Specials,
    expected: Tokens,
    source: Vocabulary | None,
    scratch: Path,
) -> Check:
    pieces = header.metadata.get("tokenizer.ggml.tokens", [])
    faults, limits = [], []
    for probe in expected.probes:
        ids = tokenize(runtime, gguf, probe.text, scratch, "--no-bos")
        if ids != probe.ids:
            difference = _first_difference(probe, ids, pieces, source)
            if reason := next((concession.reason for concession in probe.concessions if concession.ids == ids), None):
                limits.append(f"llama.cpp itself can't match this tokenizer: {reason}. {difference}")
            else:
                faults.append(difference)
    faults, limits = faults[:1] + _table_faults(header, expected, source), limits[:1]
    if expected.probes and found.bos != expected.bos:
        said = ["adds no BOS" if bos is None else f"adds BOS {bos}" for bos in (found.bos, expected.bos)]
        faults.append(f"The GGUF {said[0]}, and the source {said[1]}.")
    if header.setting("attention.causal") is not False and expected.stops:
        if found.eos not in expected.stops:
            faults.append(f"The EOS id is {found.eos}, and the source stops at {expected.stops}.")
        if lost := [f"{pieces[i] if i < len(pieces) else ''} (id {i})" for i in expected.stops if i not in found.stops]:
            full = len({header.metadata.get(slot) for slot in STOP_SLOTS} & set(expected.stops)) == len(STOP_SLOTS)
            cause = ": GGUF holds only three stop tokens" if full else ""
            (limits if full else faults).append(f"The runtime doesn't stop at {some(lost)}{cause}.")
    for name, wanted in expected.templates.items():
        text = header.metadata.get(TEMPLATE if name == "default" else f"{TEMPLATE}.{name}")
        if not isinstance(text, str) or digest([text]) != wanted:
            faults.append(f"The {name} chat template {'differs from the source' if text else 'is missing'}.")
    if expected.without_rows:
        limits.append(f"The model has no embedding row for {some(expected.without_rows)}, so no GGUF can hold it.")
    count = sum(len(probe.ids) for probe in expected.probes)
    if not faults and not expected.probes:
        return Check("tokens", NOT_RUN, detail="The source has no tokenizer.json to compare with.")
    status = FAILED if faults else LIMITED if limits else PASSED
    figure = "differ" if faults or limits else f"{count:,} ids, BOS, stop tokens and templates equal"
    return Check("tokens", status, figure, "equal", " ".join(faults + limits), {"probe_tokens": count})


def _first_difference(probe: Probe, ids: list[int], pieces: list[str], source: Vocabulary | None) -> str:
    at = next((i for i, pair in enumerate(zip(ids, probe.ids, strict=False)) if pair[0] != pair[1]), None)
    at = min(len(ids), len(probe.ids)) if at is None else at
    wanted, got = probe.ids[at : at + 4], ids[at : at + 4]
    if source:
        offsets = source.tokenizer.encode(probe.text, add_special_tokens=False).offsets
        start = offsets[min(at, len(offsets) - 1)][0]
        text = probe.text[max(0, start - 20) : start + 20]
    else:
        text = "".join(pieces[i] for i in probe.ids[max(0, at - 5) : at + 5] if i < len(pieces))
    return f"First difference in {text!r}: the source gives {wanted}, the runtime {got}."


def _table_faults(header: Header, expected: Tokens, source: Vocabulary | None) -> list[str]:
    """Damage in a rare token or merge would slip past any probe, so the tables are compared whole."""
    faults, merges = [], header.metadata.get("tokenizer.ggml.merges", [])
    if expected.merges_sha256 and digest(merges) != expected.merges_sha256:
        wanted = merges_of(source.document()) if source else []
        first = next((merge for i, merge in enumerate(wanted) if merges[i : i + 1] != [merge]), None)
        faults.append("The merges differ from tokenizer.json's" + (f", first at {first!r}." if first else "."))
    pieces = header.metadata.get("tokenizer.ggml.tokens", [])
    ordinary = (piece for start, stop in expected.ordinary_spans for piece in pieces[start:stop])
    if expected.ordinary_sha256 and digest(ordinary) != expected.ordinary_sha256:
        faults.append("The vocabulary differs from tokenizer.json's.")
    return faults
