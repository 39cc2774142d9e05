"""For some families, `save_pretrained` writes tensor names that differ from the published ones upstream expects."""

import re

from portkit.patching import Checkpoint, Patch, Pending, Upstream, current, renaming, samples, weight

# For each prefix of an architecture's name: pairs of a saved pattern and its published form.
RENAMES = {
    "BitNet": ((r"\.attn_sub_norm\.", ".inner_attn_ln."), (r"\.ffn_sub_norm\.", ".ffn_layernorm.")),
    "DeepseekV4For": (
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
    "HYV4": (
        (r"\.hc_pre\.hc_head\.", ".hc_head."),
        (r"\.hc_pre\.(hc_(?:attn|mlp)_layer)\.", r".\1.hc_pre."),
        (r"(\.mlp(?:\.shared_experts)?)\.linear_gate\.", r"\1.gate_proj."),
    ),
    "KimiLinear": ((r"\.block_sparse_moe\.((?:gate|up|down)_proj)\.", r".mlp.\1."),),
    "Glm4Moe": ((r"\.mlp\.gate\.expert_bias$", ".mlp.gate.e_score_correction_bias"),),
}


def published_name(checkpoint: Checkpoint, name: str) -> str:
    for family, renames in RENAMES.items():
        for saved, known in renames if checkpoint.architecture.startswith(family) else ():
            name = re.sub(saved, known, name)
    return name


def has_saved_names(checkpoint: Checkpoint) -> bool:
    if checkpoint.adapter or not checkpoint.architecture.startswith(tuple(RENAMES)):
        return False
    return any(published_name(checkpoint, name) != name for name in checkpoint.tensors)


def fixed(upstream: Upstream) -> bool:
    def writes(family: str, saved: str, wanted: str) -> bool:
        hyper = {"hc_mult": 4, "hc_eps": 1e-6, "hc_magnitude": 2.0}
        linear = {"full_attn_layers": [1], "head_dim": 16, "short_conv_kernel_size": 4}
        sample = samples.deepseek(model_type="trial", v_head_dim=16, **samples.DIALECTS, **hyper).with_config(
            architectures=[f"{family}ForCausalLM"],
            linear_attn_config=linear,
            num_shared_experts=1,
            routed_scaling_factor=1.0,
        )
        return wanted in sample.with_tensors({f"model.{saved}": weight(samples.WIDTH)}).convert(upstream).tensors

    return (
        writes("HYV4", "layers.0.hc_pre.hc_attn_layer.hc_base", "blk.0.hc_attn_base.weight")
        and writes("KimiLinear", "layers.0.block_sparse_moe.up_proj.weight", "blk.0.ffn_up.weight")
        and writes("Glm4Moe", "layers.1.mlp.gate.expert_bias", "blk.1.exp_probs_b.bias")
    )


PATCH = Patch(
    status=Pending(),
    applies=has_saved_names,
    hooks=renaming(lambda name: published_name(current().checkpoint, name)),
    fixed=fixed,
)
