"""nvidia/Nemotron-H-4B-Base-8K: a dense model that upstream takes for a mixture of experts."""

from portkit.patches import nemotron_h_dense, nemotron_h_layer_kinds, tokenizer_bos, tokenizer_splitting
from portkit.wrappers import hf

PATCHES = (nemotron_h_dense.PATCH, nemotron_h_layer_kinds.PATCH)
SOMETIMES = (tokenizer_bos.PATCH, tokenizer_splitting.PATCH)  # the published tokenizer has not been tried

if __name__ == "__main__":
    hf.main(PATCHES)
