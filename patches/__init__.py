"""Fixes for llama.cpp's converter. Each file describes one defect, tests whether it applies, and hooks in a fix."""
