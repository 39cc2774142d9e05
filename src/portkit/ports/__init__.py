"""Manages ports: creating, locking, reproducing, hosting and claiming them, and moving the llama.cpp pin."""
