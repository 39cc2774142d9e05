"""The tokens check: compares llama.cpp's token ids, BOS, stop tokens and chat templates with the source's."""

from portkit.checkpoint.tokenizer.templates import as_saved
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.checks import FAILED, LIMITED, NOT_RUN, PASSED, Check
from portkit.errors import list_some
from portkit.gguf_file.header import Header
from portkit.runtime.engine import SpecialTokens
from portkit.verification.expected_tokens import merges_of
from portkit.verification.oracle import TokenProbe, Tokens, digest

STOP_SLOTS = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
TEMPLATE = "tokenizer.chat_template"
NO_TOKENIZER = (
    "The source has no tokenizer.json, and transformers loads no tokenizer from it to compare with. If the tokenizer "
    "is the checkpoint's own code, give --trust-remote-code."
)


def check_tokens(
    header: Header, specials: SpecialTokens, runtime_ids: list[list[int]], expected: Tokens, source: Vocabulary | None
) -> Check:
    """Check the file's tokenizer. `runtime_ids` holds llama.cpp's token ids for each of `expected.probes`."""
    pieces = header.metadata.get("tokenizer.ggml.tokens", [])
    faults, limits = [], []
    for probe, ids in zip(expected.probes, runtime_ids, strict=True):
        if ids != probe.ids:
            difference = _first_difference(probe, ids, pieces, source)
            if reason := next((concession.reason for concession in probe.concessions if concession.ids == ids), None):
                limits.append(f"llama.cpp itself can't match this tokenizer: {reason}. {difference}")
            else:
                faults.append(difference)
    faults, limits = faults[:1] + _table_faults(header, expected, source), limits[:1]
    if expected.probes and specials.bos != expected.bos:
        phrases = ["adds no BOS" if bos is None else f"adds BOS {bos}" for bos in (specials.bos, expected.bos)]
        faults.append(f"The GGUF {phrases[0]}, and the source {phrases[1]}.")
    if header.setting("attention.causal") is not False and expected.stops:
        if specials.eos not in expected.stops:
            faults.append(f"The EOS id is {specials.eos}, and the source stops at {expected.stops}.")
        if missed := [
            f"{pieces[i] if i < len(pieces) else ''} (id {i})" for i in expected.stops if i not in specials.stops
        ]:
            full = len({header.metadata.get(slot) for slot in STOP_SLOTS} & set(expected.stops)) == len(STOP_SLOTS)
            cause = ": GGUF holds only three stop tokens" if full else ""
            (limits if full else faults).append(f"The runtime doesn't stop at {list_some(missed)}{cause}.")
    for name, expected_digest in expected.templates.items():
        text = header.metadata.get(TEMPLATE if name == "default" else f"{TEMPLATE}.{name}")
        if not isinstance(text, str) or expected_digest not in (digest([text]), digest([as_saved(text)])):
            faults.append(f"The {name} chat template {'differs from the source' if text else 'is missing'}.")
    if source and source.text and (before := source.wrapping()[0])[1:]:
        limits.append(f"The source starts every text with the ids {before}, and GGUF can add only the first.")
    if expected.without_rows:
        limits.append(f"The model has no embedding row for {list_some(expected.without_rows)}, so no GGUF can hold it.")
    count = sum(len(probe.ids) for probe in expected.probes)
    if not faults and not expected.probes:
        return Check("tokens", NOT_RUN, detail=NO_TOKENIZER)
    status = FAILED if faults else LIMITED if limits else PASSED
    figure = "differ" if faults or limits else f"{count:,} ids, BOS, stop tokens and templates equal"
    return Check("tokens", status, figure, "equal", " ".join(faults + limits), {"probe_tokens": count})


def _first_difference(probe: TokenProbe, ids: list[int], pieces: list[str], source: Vocabulary | None) -> str:
    at = next((i for i, pair in enumerate(zip(ids, probe.ids, strict=False)) if pair[0] != pair[1]), None)
    at = min(len(ids), len(probe.ids)) if at is None else at
    expected, actual = probe.ids[at : at + 4], ids[at : at + 4]
    if source and source.text:
        offsets = source.tokenizer.encode(probe.text, add_special_tokens=False).offsets
        start = offsets[min(at, len(offsets) - 1)][0]
        text = probe.text[max(0, start - 20) : start + 20]
    else:
        text = "".join(pieces[i] for i in probe.ids[max(0, at - 5) : at + 5] if i < len(pieces))
    return f"First difference in {text!r}: the source gives {expected}, the runtime {actual}."


def _table_faults(header: Header, expected: Tokens, source: Vocabulary | None) -> list[str]:
    """Compare the whole vocabulary and merge list, since test texts would miss damage in a rare token or merge."""
    faults, merges = [], header.metadata.get("tokenizer.ggml.merges", [])
    if expected.merges_sha256 and digest(merges) != expected.merges_sha256:
        source_merges = merges_of(source.document()) if source else []
        first = next((merge for i, merge in enumerate(source_merges) if merges[i : i + 1] != [merge]), None)
        faults.append("The merges differ from tokenizer.json's" + (f", first at {first!r}." if first else "."))
    pieces = header.metadata.get("tokenizer.ggml.tokens", [])
    ordinary = (piece for start, stop in expected.ordinary_spans for piece in pieces[start:stop])
    if expected.ordinary_sha256 and digest(ordinary) != expected.ordinary_sha256:
        faults.append("The vocabulary differs from tokenizer.json's.")
    return faults
