"""Builds a release: many verified GGUF files from one source, their model card, and the upload to the hub."""
