"""A GGUF that another tool wrote, in Hugging Face's terms. This undoes what llama.cpp's converter does."""
