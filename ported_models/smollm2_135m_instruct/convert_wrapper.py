"""HuggingFaceTB/SmolLM2-135M-Instruct: the control. Upstream converts it, but not its fine-tuned tokenizers."""

from portkit.patches import tokenizer_splitting
from portkit.wrappers import hf

PATCHES = ()
SOMETIMES = (tokenizer_splitting.PATCH,)

if __name__ == "__main__":
    hf.main(PATCHES)
