"""Obtains, checks, compiles and moves the pinned llama.cpp."""
