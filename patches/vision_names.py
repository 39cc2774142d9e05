"""transformers 5 saves a SigLIP or CLIP tower without `vision_model.` in its names, and upstream can't map those."""

import re
from functools import partial

from portkit.patching import Checkpoint, Patch, Pending, Upstream, renaming, samples

SHORT = re.compile(r"(?<![^.])vision_tower\.(?=(embeddings|encoder|post_layernorm|pre_layrnorm|head)\.)")


def has_short_names(checkpoint: Checkpoint) -> bool:
    tower = checkpoint.config.get("vision_config")
    family = isinstance(tower, dict) and str(tower.get("model_type")).startswith(("siglip", "clip"))
    return family and not checkpoint.adapter and any(map(SHORT.search, checkpoint.tensors))


def fixed(upstream: Upstream) -> bool:
    usual = samples.gemma3_tower()
    return (
        usual.renamed(partial(re.sub, r"vision_model\.", "")).convert(upstream).has_tensors_of(usual.convert(upstream))
    )


PATCH = Patch(
    status=Pending(),
    applies=has_short_names,
    hooks=renaming(partial(SHORT.sub, "vision_tower.vision_model.")),
    fixed=fixed,
)
