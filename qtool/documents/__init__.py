"""Calibration and evaluation data: from files, in the forms that trainers take, to token ids."""

from qtool.documents.encoding import sequences
from qtool.documents.kinds import Completion, Conversation, Document, RunningText, Tokens
from qtool.documents.reading import read_documents, split_column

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
