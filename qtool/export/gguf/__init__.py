"""GGUF for llama.cpp: a model's settings and vocabulary in its terms, and the file."""
