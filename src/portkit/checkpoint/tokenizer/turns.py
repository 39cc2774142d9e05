"""Finds the tokens that end an assistant's turn, in sample conversations that any template engine has rendered."""

import os
import re
from collections.abc import Sequence

QUESTION, ANSWER, NEXT_QUESTION = "FirstQuestion", "FirstAnswer", "NextQuestion"
MESSAGES = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": NEXT_QUESTION},
]
SAMPLES = ((MESSAGES[:2], False), (MESSAGES, True))  # each with whether it ends in the prompt for an answer


def closing_tokens(rendered: Sequence[str], added: Sequence[str]) -> list[str]:
    """Return the tokens of `added` that follow the answer in the rendered SAMPLES, in their order."""
    at_the_end, between_turns = (text.partition(ANSWER)[2].partition(NEXT_QUESTION)[0] for text in rendered)
    present = [text for text in added if text.strip() and text in at_the_end + between_turns]
    if not present:
        return []
    token = re.compile("|".join(map(re.escape, sorted(present, key=len, reverse=True))))
    # Some templates add an EOS only after the last turn, so what both texts have comes first. Others close no turn,
    # and the model ends its own by opening the user's.
    opens_next_turn = token.findall(between_turns) if token.match(between_turns.lstrip()) else []
    shared = os.path.commonprefix([at_the_end, between_turns])  # noqa: RUF071
    return token.findall(shared) or token.findall(at_the_end) or opens_next_turn
