"""Upstream fails on a missing config key that transformers doesn't save, because it derives or renames it."""

from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any

from portkit.patching import Original, Patch, Pending, Upstream, always, current, samples, stand_aside

Setting = Callable[[str], Any]


def count_leading(kind: str, kinds: list[str] | None) -> int | None:
    return len(list(takewhile(kind.__eq__, kinds))) if kinds else None


# How to compute a key of the published configs from the keys that transformers uses instead.
DERIVED_KEYS: dict[str, Callable[[Setting], Any]] = {
    "first_k_dense_replace": lambda setting: count_leading("dense", setting("mlp_layer_types")),
    "num_hash_layers": lambda setting: count_leading("hash_moe", setting("mlp_layer_types")),
    "rotary_pct": lambda setting: 1.0 if setting("model_type") == "cohere2" else None,  # it rotates the whole head
}


class HparamsWithFallback(dict[str, Any]):
    """Hyperparameters that fall back to transformers' value for a missing key.

    That happens only where upstream would have failed, so the output of other checkpoints doesn't change.
    """

    def __missing__(self, key: str) -> Any:
        from portkit.patching import reference

        checkpoint = current().checkpoint
        value = reference.implied(checkpoint, key)
        if value is None and key in DERIVED_KEYS:
            value = DERIVED_KEYS[key](lambda name: reference.setting(checkpoint, name))
        if value is None:
            raise KeyError(key)
        current().calls[PATCH.name] += 1
        return value


def add_fallback(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    model.hparams = HparamsWithFallback(model.hparams)
    stand_aside()


def find_hparam(original: Original, model: Any, keys: Iterable[str], *args: Any, **kwargs: Any) -> Any:
    stand_aside()
    try:
        return original(keys, *args, **kwargs)
    except KeyError:
        for key in keys:
            try:
                return model.hparams[key]
            except KeyError:
                continue
        raise


def fixed(upstream: Upstream) -> bool:
    sample = samples.llama().with_config(architectures=["Cohere2ForCausalLM"], model_type="cohere2")
    return "{arch}.rope.dimension_count" in sample.convert(upstream).metadata


PATCH = Patch(
    status=Pending(),
    applies=always,
    hooks={"TextModel.__init__": add_fallback, "ModelBase.find_hparam": find_hparam},
    fixed=fixed,
)
