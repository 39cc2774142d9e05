"""What a checkpoint's tokenizer is, and what llama.cpp can make of it."""
