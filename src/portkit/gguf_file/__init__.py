"""Reads, writes and compares GGUF files: their headers, their tensor types and their values."""
