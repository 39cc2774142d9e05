"""EleutherAI/pythia-410m: upstream looks for a rotary setting that transformers 5 has moved."""

from portkit.patches import neox_rotary
from portkit.wrappers import hf

PATCHES = (neox_rotary.PATCH,)

if __name__ == "__main__":
    hf.main(PATCHES)
