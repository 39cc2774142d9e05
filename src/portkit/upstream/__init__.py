"""Fetches and checks llama.cpp's pinned source, and records facts about how it behaves."""
