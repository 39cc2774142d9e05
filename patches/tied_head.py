"""A model with tied embeddings that stores only the output head converts to a file with no embeddings."""

from portkit.patching import Checkpoint, Patch, Pending, Sample, Upstream, current, renaming, samples


def has_only_the_head(checkpoint: Checkpoint) -> bool:
    tied = checkpoint.settings.get("tie_word_embeddings", True)
    return bool(tied and checkpoint.head and not checkpoint.embeddings and not checkpoint.adapter)


def rename_head_to_embeddings(name: str) -> str:
    from portkit.patching import reference

    checkpoint = current().checkpoint
    assert checkpoint.head
    if name in (checkpoint.head, checkpoint.tensors[checkpoint.head].key) and (model := reference.skeleton(checkpoint)):
        embeddings = reference.name_of(model, model.get_input_embeddings()) or name
        if reference.short(embeddings) not in map(reference.short, checkpoint.tensors):
            return embeddings
    return name


def fixed(upstream: Upstream) -> bool:
    def finds(usual: Sample, table: str) -> bool:
        head_only = usual.renamed(lambda name: "lm_head.weight" if name == table else name)
        return head_only.convert(upstream).has_tensors_of(usual.convert(upstream))

    gemma = samples.family("Gemma2ForCausalLM", model_type="gemma2")  # its converter drops a head
    table = "model.embed_tokens.weight"
    return (
        finds(samples.llama(tie_word_embeddings=True), table)
        and finds(gemma.with_tensors(samples.llama().tensors), table)
        and finds(samples.gpt2(), "transformer.wte.weight")
    )


PATCH = Patch(status=Pending(), applies=has_only_the_head, hooks=renaming(rename_head_to_embeddings), fixed=fixed)
