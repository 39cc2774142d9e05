"""A tied model saved under the head's name alone converts to a file with no embeddings."""

from portkit.patching import Checkpoint, Patch, Pending, current, renaming


def has_only_the_head(checkpoint: Checkpoint) -> bool:
    tied = checkpoint.settings.get("tie_word_embeddings", True)
    return bool(tied and checkpoint.head and not checkpoint.embeddings and not checkpoint.adapter)


def as_embeddings(name: str) -> str:
    from portkit.patching import reference

    checkpoint = current().checkpoint
    assert checkpoint.head
    if name in (checkpoint.head, checkpoint.tensors[checkpoint.head].key) and (model := reference.skeleton(checkpoint)):
        wanted = reference.name_of(model, model.get_input_embeddings()) or name
        if reference.short(wanted) not in map(reference.short, checkpoint.tensors):
            return wanted
    return name


PATCH = Patch(status=Pending(), applies=has_only_the_head, hooks=renaming(as_embeddings))
