"""Tests whether llama.cpp follows each architecture's config settings. `make atlas` stores the results."""
