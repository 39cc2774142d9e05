"""The settings check: values that logits over a short text barely see."""

import math
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.findings import FAILED, NOT_RUN, PASSED
from portkit.gguf_file.header import Header
from portkit.verification.oracle import Settings
from portkit.verification.report import Check

EPSILON_KEYS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_sequence_length")
RUNTIME_ROPE_BASE = 10000.0


def expect_settings(checkpoint: Checkpoint, defaults: dict[str, Any]) -> Settings:
    """`defaults` are transformers' own, and tell which of several keys the model really reads."""

    def stated(keys: tuple[str, ...]) -> Any:
        values = (
            (defaults | checkpoint.settings).get(key) for key in sorted(keys, key=lambda key: key not in defaults)
        )
        return next((value for value in values if type(value) in (int, float)), None)

    rope = checkpoint.rope
    base = rope["rope_theta"] or Checkpoint(checkpoint.source, defaults).rope["rope_theta"]
    return Settings(
        norm_epsilon=stated(EPSILON_KEYS),
        rope_base=base if isinstance(base, (int, float)) else None,
        rope_factor=rope.get("factor") if rope["rope_type"] in ("linear", "yarn") else None,
        context_length=stated(CONTEXT_KEYS),
    )


def check_settings(header: Header, expected: Settings) -> Check:
    epsilon = header.setting("attention.layer_norm_rms_epsilon") or header.setting("attention.layer_norm_epsilon")
    compared: dict[str, tuple[Any, Any]] = {
        "norm epsilon": (epsilon, expected.norm_epsilon),
        "rope base": (header.setting("rope.freq_base") or RUNTIME_ROPE_BASE, expected.rope_base),
        "rope factor": (header.setting("rope.scaling.factor") or 1.0, expected.rope_factor),
        "context length": (header.setting("context_length"), expected.context_length),
    }
    compared = {name: pair for name, pair in compared.items() if pair[1] is not None}
    if not compared:
        return Check("settings", NOT_RUN, detail="The config states none of them.")
    # Some encoders reserve their first two positions.
    slack = {"context length": 2 if header.setting("attention.causal") is False else 0}
    faults = [
        f"The {name} is {_number(found)}, and the config says {_number(wanted)}."
        for name, (found, wanted) in compared.items()
        if not isinstance(found, (int, float))
        or not math.isclose(found, wanted, rel_tol=2e-7, abs_tol=slack.get(name, 0))
    ]
    figure = ", ".join(f"{name} {_number(found)}" for name, (found, _) in compared.items())
    figures = {name.replace(" ", "_"): {"gguf": pair[0], "source": pair[1]} for name, pair in compared.items()}
    return Check("settings", FAILED if faults else PASSED, figure, "equal", " ".join(faults), figures)


def _number(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else "missing" if value is None else str(value)
