"""Qwen3.5 and Qwen3.5-MoE in NVFP4: wrong at older commits, and held whole in memory at the pin."""

from portkit.patches import (
    fp8_draft_layers,
    kv_cache_scales,
    nvfp4_float_tensors,
    nvfp4_lazy_packing,
    nvfp4_prefixes,
    nvfp4_scales,
    nvfp4_value_heads,
    qwen35_absent_mtp,
    tokenizer_bos,
    tokenizer_class,
    tokenizer_splitting,
)
from portkit.wrappers import hf

PATCHES = (nvfp4_lazy_packing.PATCH,)
SOMETIMES = (
    # By what the checkpoint holds.
    nvfp4_float_tensors.PATCH,
    fp8_draft_layers.PATCH,
    qwen35_absent_mtp.PATCH,
    kv_cache_scales.PATCH,
    tokenizer_bos.PATCH,
    tokenizer_splitting.PATCH,
    # At older commits, and under transformers 4.
    nvfp4_prefixes.PATCH,
    nvfp4_scales.PATCH,
    nvfp4_value_heads.PATCH,
    tokenizer_class.PATCH,
)

if __name__ == "__main__":
    hf.main(PATCHES)
