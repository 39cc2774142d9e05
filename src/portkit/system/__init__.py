"""Wraps what differs between operating systems (locks, links, signals, processes), and has the cache and the worker."""
