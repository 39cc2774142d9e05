"""Answers one question about a GGUF: is this file the same model?"""
