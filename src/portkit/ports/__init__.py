"""Ports: a model's choices, lock, oracle, hosting and claim."""
