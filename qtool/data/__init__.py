"""Calibration and evaluation data: from files, in the forms that trainers take, to token ids."""

from qtool.data.encoding import sequences
from qtool.data.kinds import Completion, Conversation, Document, RunningText, Tokens
from qtool.data.reading import read_documents, split_column

__all__ = [
    "Completion",
    "Conversation",
    "Document",
    "RunningText",
    "Tokens",
    "read_documents",
    "sequences",
    "split_column",
]
