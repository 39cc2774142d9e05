"""HuggingFaceTB/SmolLM2-135M-Instruct: upstream converts it, but transformers 5 shows it another tokenizer."""

from portkit.patches import tokenizer_splitting
from portkit.wrappers import hf

PATCHES = (tokenizer_splitting.PATCH,)

if __name__ == "__main__":
    hf.main(PATCHES)
