"""Writing GGUF for llama.cpp: a model's settings, vocabulary and tensors in its terms, and then the file."""
