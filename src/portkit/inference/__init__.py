"""Everything about running a finished GGUF: the command for llama.cpp, its memory, and Ollama's files."""
