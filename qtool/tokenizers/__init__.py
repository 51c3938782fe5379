"""Text to token ids and back: tokenizer.json, SentencePiece and tiktoken behind one class."""

from qtool.tokenizers.files import read_files
from qtool.tokenizers.overlay import replace_files
from qtool.tokenizers.stream import TextStream
from qtool.tokenizers.tokenizer import Tokenizer, load

__all__ = ["TextStream", "Tokenizer", "load", "read_files", "replace_files"]
