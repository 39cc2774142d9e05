"""Reads a checkpoint's tokenizer, and compares its rules with those that llama.cpp has."""
