"""Builds the tokenized test inputs for an embedding model, a reranker or a classifier."""

from portkit.checkpoint import Checkpoint, kind
from portkit.verification.oracle import TextSample

LONGEST = 640  # tokens; longer than the attention windows of common encoders
PAIRS = (
    ("How long do wild elephants live?", "In the wild, an elephant can live for sixty or seventy years."),
    ("How long do wild elephants live?", "The ferry to the island leaves at nine, and takes forty minutes."),
    ("what is the boiling point of water", "At sea level, water boils at 100 degrees Celsius."),
)


def samples(checkpoint: Checkpoint, corpus: str, template: str | None, longest: int) -> list[TextSample]:
    """Return test inputs, tokenized by the source's tokenizer. Without `template`, the last is the longest allowed.

    `template` formats a query and a document for a reranker that answers yes or no.
    """
    vocabulary = checkpoint.vocabulary
    assert vocabulary
    context = checkpoint.settings.get("max_position_embeddings") or LONGEST
    limit = min(checkpoint.sentence.max_length or LONGEST, context - 2, LONGEST, longest)

    def ids(text: str) -> list[int]:
        return list(vocabulary.tokenizer.encode(text, add_special_tokens=False).ids)

    if template:
        texts = (template.replace("{query}", query).replace("{document}", document) for query, document in PAIRS)
        return [TextSample(ids=ids(text)[-limit:]) for text in texts]
    if checkpoint.sentence.pooling or not kind.has_task_head(checkpoint) or not kind.scores_pairs(checkpoint):
        before, after = vocabulary.wrapping()
        text_limit = limit - len(before) - len(after)
        return [TextSample(ids=before + ids(text)[:text_limit] + after) for text in (*PAIRS[0], PAIRS[1][1], corpus)]
    layout, second_type, pairs = vocabulary.pairing(), kind.second_type(checkpoint), []
    for query, document in (*PAIRS, (PAIRS[0][0], corpus)):
        first = layout.before + ids(query)[: limit // 3] + layout.between
        rest = ids(document)[: limit - len(first) - len(layout.after)] + layout.after
        pairs.append(TextSample(ids=first + rest, second_from=len(first) if second_type else None))
    return pairs
