"""Runs upstream's two scripts with patches applied. The only code that imports the vendored llama.cpp."""
