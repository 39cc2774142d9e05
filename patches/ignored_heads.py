"""Trainers save extra heads, such as PPO's value head. transformers ignores them, but upstream fails on them."""

from typing import Any

from portkit.patching import (
    OTHER_TOWERS,
    Checkpoint,
    Original,
    Patch,
    Pending,
    Upstream,
    current,
    hooked,
    samples,
    stand_aside,
    weight,
)


def extra_tensors(checkpoint: Checkpoint) -> set[str]:
    """Return the tensors that are outside the model's layers, embeddings, output head and other towers."""
    body = (checkpoint.embeddings or "").rpartition(".")[0].rpartition(".")[0]
    inside = (f"{body}.layers.", f"{body}.h.", "mtp.", "lm_head.", "embed_out.")
    return {
        name
        for name in checkpoint.tensors
        if not name.startswith(inside) and not OTHER_TOWERS.search(name) and name != checkpoint.embeddings
    }


def has_extras(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and bool(extra_tensors(checkpoint))


def is_ignored(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether transformers ignores the tensor and has no top-level module of that name.

    An unused tensor inside a module that the model does have may belong to a quantization scheme, so it isn't a head.
    """
    from portkit.patching import reference

    if (model := reference.skeleton(checkpoint)) is None or reference.purpose(checkpoint, name) != (False, ""):
        return False
    return reference.short(name).partition(".")[0] not in {
        reference.short(n).partition(".")[0] for n in model.state_dict()
    }


def drop_heads(original: Original, model: Any) -> None:
    session, dropped = current(), []
    candidates = extra_tensors(session.checkpoint)

    def modify_tensors(modify: Original, _: Any, data: Any, name: str, bid: int | None) -> Any:
        try:
            yield from modify(data, name, bid)
        except ValueError as error:
            if "Can not map" not in str(error) or name not in candidates or not is_ignored(session.checkpoint, name):
                raise
            dropped.append(name)

    with hooked(type(model), "modify_tensors", modify_tensors):
        original()
    if dropped:
        session.findings.warn(
            f"Left out, as transformers does: {', '.join(dropped[:4])}{' and more' * bool(dropped[4:])}."
        )
    else:
        stand_aside()


def fixed(upstream: Upstream) -> bool:
    usual = samples.llama()
    trained = usual.with_tensors({"v_head.summary.weight": weight(1, samples.WIDTH)})
    return trained.convert(upstream).has_tensors_of(usual.convert(upstream))


PATCH = Patch(status=Pending(), applies=has_extras, hooks={"ModelBase.prepare_tensors": drop_heads}, fixed=fixed)
