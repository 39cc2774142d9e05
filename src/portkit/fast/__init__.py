"""Writes tensors in cache-sized pieces on all cores, with the same bytes as upstream."""
