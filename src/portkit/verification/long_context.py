"""Plans the long-context tests: a passage longer than the attention window, and one at far RoPE positions."""

from dataclasses import dataclass, replace
from itertools import cycle, islice

from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Passages
from portkit.verification.reference import SourceFacts
from portkit.verification.settings import is_capped
from portkit.verification.text_size import active_parameters, affordable_tokens

SCORED = 64  # positions at a passage's end
WORK = 10**12  # parameters times tokens: about half a minute in each engine, on two cores
SCORES = 2**27  # the most attention scores in one layer, which transformers holds in memory at once
LEAST_POSITION = 4096


@dataclass(frozen=True)
class LongContext:
    long: Passages | None  # past the window
    spread: Passages | None  # few tokens, at positions far apart
    beyond: str = ""  # a note on what could not be tested


def plan_long_context(model: GgufModel, facts: SourceFacts, ids: list[int], near: Passages) -> LongContext:
    """Plan the passages that follow `near`, the usual ones, from the text's `ids`."""
    short, bos = len(near.tokens[0]), near.bos
    settings, long, beyond = facts.settings, None, ""
    limit = settings.context_length or model.header.setting("context_length") or short
    if is_capped(model.header, settings):
        limit = model.header.setting("context_length")
    # The file's own window counts too, since the source may have none.
    windows = [
        size
        for size in (settings.window, model.header.setting("attention.sliding_window"))
        if size and size < limit - 1
    ]
    if windows:
        heads = settings.others.get("attention.head_count", 32)
        wanted = min(max(2 * min(windows), short), min(windows) + 1024)
        needed = max(min(windows) + SCORED, affordable_tokens(model))
        length = int(min(wanted, needed, limit, WORK / active_parameters(model), (SCORES / heads) ** 0.5))
        if length >= min(min(windows) + SCORED, wanted, limit):
            long = Passages([list(islice(cycle(ids), length))], bos, max(length // 2, length - SCORED))
        else:
            beyond = f"A text past the window of {min(windows):,} would take too long, so only its size was compared."
    # A single short passage is followed by other tokens, which go through other experts.
    tokens = near.tokens[:1] if near.tokens[1:] else [ids[short : 2 * short]]
    return LongContext(long, spread_out(model, facts, replace(near, tokens=tokens)), beyond)


def spread_out(model: GgufModel, facts: SourceFacts, near: Passages) -> Passages | None:
    """Return the same tokens at positions far apart, or None if that can't be tested."""
    settings, count = facts.settings, len(near.tokens[0])
    limit = min(filter(None, (settings.context_length, model.header.setting("context_length"))), default=count)
    original = int(settings.others.get("rope.scaling.original_context_length", 0))
    far = min(limit, max(LEAST_POSITION, 2 * original))
    # Attention temperature uses the batch's own positions, which stay close together.
    if not facts.takes_positions or far <= count or model.header.setting("attention.temperature_scale"):
        return None
    switch = model.header.setting("rope.scaling.original_context_length") or far
    return replace(near.spread(far), long_rope="rope_factors_long.weight" in model.tensors and far > switch)
