"""Turns one checkpoint into one GGUF file: reads the source, chooses the output, and runs the converter."""
