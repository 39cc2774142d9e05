"""Finds, builds and calls llama.cpp's binaries."""
