"""Runs llama.cpp's two converter scripts with patches applied. No other package imports the vendored llama.cpp."""
