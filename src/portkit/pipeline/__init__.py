"""Holds the public functions, and the order of a conversion's stages."""
