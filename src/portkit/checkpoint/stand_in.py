"""Presents a checkpoint whose class the converter lacks as one of a class that it has."""

from dataclasses import replace

from portkit.checkpoint import kind
from portkit.checkpoint.model import TEXT_CONFIGS, Checkpoint


def as_stand_in(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint as its stand-in class would have saved it, or unchanged if it has none."""
    if not (stand_in := checkpoint.stand_in):
        return checkpoint
    config = dict(checkpoint.config)
    config.update(architectures=[stand_in.architecture], model_type=stand_in.model_type)
    for key in (key for key in TEXT_CONFIGS if isinstance(config.get(key), dict)):  # upstream would prefer its class
        config[key] = {name: value for name, value in config[key].items() if name != "architectures"}
    view = replace(checkpoint, stand_in=None, original=checkpoint)
    if stand_in.old_prefix != stand_in.new_prefix:
        tensors = {
            stand_in.new_prefix + name.removeprefix(stand_in.old_prefix or stand_in.new_prefix): info
            for name, info in checkpoint.tensors.items()
            if name.startswith(stand_in.old_prefix)
        }
        view = replace(view, tensors=tensors, derived=True)
    if stand_in.new_prefix and kind.kind_of(checkpoint) == kind.EMBEDDING:  # the class has a head, which nothing uses
        for level in (config, *(config[key] for key in TEXT_CONFIGS if isinstance(config.get(key), dict))):
            level["tie_word_embeddings"] = True
    return view.with_config(config)
