"""Qwen3.5 and Qwen3.5-MoE in NVFP4: wrong at older commits, and held whole in memory at the pin."""

from portkit.patches import nvfp4_float_tensors, nvfp4_lazy_packing, nvfp4_prefixes, nvfp4_scales, nvfp4_value_heads
from portkit.wrappers import hf

PATCHES = (
    nvfp4_float_tensors.PATCH,
    nvfp4_lazy_packing.PATCH,
    nvfp4_prefixes.PATCH,
    nvfp4_scales.PATCH,
    nvfp4_value_heads.PATCH,
)

if __name__ == "__main__":
    hf.main(PATCHES)
