"""Tries every architecture that transformers and the pin both know, and every setting of each. `make atlas` runs it."""
