"""openai-community/gpt2: upstream tries to map its causal masks as weights."""

from portkit.patches import gpt2_masks
from portkit.wrappers import hf

PATCHES = (gpt2_masks.PATCH,)

if __name__ == "__main__":
    hf.main(PATCHES)
