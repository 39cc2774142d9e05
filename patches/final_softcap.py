"""For a Gemma 4 without logit softcapping, upstream writes no value, so the runtime caps the logits at 30."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, samples

KEY = "{arch}.final_logit_softcapping"


def states_no_cap(checkpoint: Checkpoint) -> bool:
    family = checkpoint.model_type.startswith("gemma4")
    return family and not checkpoint.settings.get("final_logit_softcapping") and not checkpoint.adapter


def disable_softcap(metadata: Metadata) -> None:
    if metadata.architecture == "gemma4":
        metadata.setdefault(KEY, 0.0)


def fixed(upstream: Upstream) -> bool:
    rope = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    sample = samples.family(
        "Gemma4ForCausalLM",
        model_type="gemma4_trial",
        layer_types=["full_attention"],
        num_kv_shared_layers=0,
        global_head_dim=samples.WIDTH,
        rope_parameters={"full_attention": rope},
    )
    return sample.with_config(final_logit_softcapping=None).convert(upstream).metadata.get(KEY) == 0


PATCH = Patch(status=Pending(), applies=states_no_cap, hooks=editing_settings(disable_softcap), fixed=fixed)
