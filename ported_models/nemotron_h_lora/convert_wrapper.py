"""PEFT adapters on Nemotron-H: the base's hyper-parameters don't resolve, and then the names don't map."""

from portkit.patches import lora_experts, nemotron_h_dense, nemotron_h_layer_kinds, nemotron_h_lora_names
from portkit.wrappers import lora

PATCHES = (nemotron_h_layer_kinds.PATCH,)
# For a dense base, for older commits, and for adapted experts.
SOMETIMES = (nemotron_h_dense.PATCH, nemotron_h_lora_names.PATCH, lora_experts.PATCH)

if __name__ == "__main__":
    lora.main(PATCHES)
