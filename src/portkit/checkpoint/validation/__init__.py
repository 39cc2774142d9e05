"""Refuses checkpoints that are damaged or inconsistent."""
