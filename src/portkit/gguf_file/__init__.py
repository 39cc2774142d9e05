"""GGUF files: their headers, their tensor types, and a scan of their values."""
