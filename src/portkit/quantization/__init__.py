"""Turns numbers into quantized blocks, and chooses types for a size. It knows no files and no models."""
