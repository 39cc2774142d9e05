"""Describes how an adapter's tokenizer splits text otherwise than its base's."""

from typing import Any

from portkit.checkpoint.tokenizer.probes import PROBES
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary, steps


def describe_splitting_difference(base: Vocabulary, tuned: Vocabulary) -> str | None:
    """Return the steps in which the two differ, with an example, or None if they give the same ids."""
    rules = [_steps(base), _steps(tuned)]
    if not base.text or not tuned.text or rules[0] == rules[1]:
        return None
    new_tokens = {token["id"] for token in tuned.added} - {token["id"] for token in base.added}
    for text in (*PROBES, "It costs  12\n\n3 or\t45."):
        before, after = (each.tokenizer.encode(text) for each in (base, tuned))
        if before.ids != after.ids and not new_tokens.intersection(after.ids):
            pairs = enumerate(zip(before.ids, after.ids, strict=False))
            at = next((i for i, pair in pairs if pair[0] != pair[1]), min(len(before), len(after)) - 1)
            own = [[step["type"] for step in one if step not in other] for one, other in (rules, rules[::-1])]
            lost, gained = ([name for name in one if name not in other] for one, other in (own, own[::-1]))
            changes = [f"lacks the base's {' and '.join(lost)} step"] * bool(lost)
            changes += [f"adds a {' and a '.join(gained)} step"] * bool(gained)
            return (
                f"The adapter's tokenizer {' and '.join(changes) or 'has other settings for ' + ' and '.join(own[1])}: "
                f"it gives {after.tokens[at : at + 3]} where the base's gives {before.tokens[at : at + 3]}."
            )
    return None


def _steps(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    return [
        step for key in ("normalizer", "pre_tokenizer", "post_processor") for step in steps(vocabulary.rules.get(key))
    ]
