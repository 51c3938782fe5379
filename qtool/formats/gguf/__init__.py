"""GGUF, llama.cpp's file: its types of blocks, its header, and reading a model from it."""

from qtool.formats.gguf.blocks import decode, encode
from qtool.formats.gguf.header import files_of, is_gguf
from qtool.formats.gguf.reading import read, stated_config
from qtool.formats.gguf.types import CONSTRAINTS

__all__ = ["CONSTRAINTS", "decode", "encode", "files_of", "is_gguf", "read", "stated_config"]
