"""nvidia/Nemotron-H-4B-Base-8K: a dense model that upstream takes for a mixture of experts."""

from portkit.patches import nemotron_h_dense, nemotron_h_layer_kinds
from portkit.wrappers import hf

PATCHES = (nemotron_h_dense.PATCH, nemotron_h_layer_kinds.PATCH)

if __name__ == "__main__":
    hf.main(PATCHES)
