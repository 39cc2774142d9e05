"""Loads and runs the source model in transformers and peft. For workers only, since it needs torch."""
