"""Verifies that a GGUF is the same model as its source."""
