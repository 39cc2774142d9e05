"""The texts that an embedding model or a scorer is run on, as its own tokenizer gives them."""

from portkit.checkpoint import Checkpoint, kind
from portkit.verification.oracle import TextSample

LONGEST = 640  # tokens, which is past the windows of the usual encoders
PAIRS = (
    ("How long do wild elephants live?", "In the wild, an elephant can live for sixty or seventy years."),
    ("How long do wild elephants live?", "The ferry to the island leaves at nine, and takes forty minutes."),
    ("what is the boiling point of water", "At sea level, water boils at 100 degrees Celsius."),
)


def samples(checkpoint: Checkpoint, corpus: str, template: str | None) -> list[TextSample]:
    """The last is as long as the model allows. `template` lays out a pair for a model that answers yes or no."""
    vocabulary = checkpoint.vocabulary
    assert vocabulary
    context = checkpoint.settings.get("max_position_embeddings") or LONGEST
    limit = min(checkpoint.sentence.max_length or LONGEST, context - 2, LONGEST)

    def ids(text: str) -> list[int]:
        return list(vocabulary.tokenizer.encode(text, add_special_tokens=False).ids)

    if template:
        texts = (template.replace("{query}", query).replace("{document}", document) for query, document in PAIRS)
        return [TextSample(ids=ids(text)[-limit:]) for text in texts]
    if checkpoint.sentence.pooling or not kind.has_task_head(checkpoint) or not kind.scores_pairs(checkpoint):
        before, after = vocabulary.wrapping()
        room = limit - len(before) - len(after)
        return [TextSample(ids=before + ids(text)[:room] + after) for text in (*PAIRS[0], PAIRS[1][1], corpus)]
    layout, second, found = vocabulary.pairing(), kind.second_type(checkpoint), []
    for query, document in (*PAIRS, (PAIRS[0][0], corpus)):
        first = layout.before + ids(query)[: limit // 3] + layout.between
        rest = ids(document)[: limit - len(first) - len(layout.after)] + layout.after
        found.append(TextSample(ids=first + rest, second_from=len(first) if second else None))
    return found
