"""Reading calibration and evaluation data, in the forms that trainers take, as token ids.

`read_documents` reads a file's rows (`csv_rows`, `json_rows`, `parquet_rows`) and makes each into a document
(`rows`). `sequences` then encodes a document.
"""

from qtool.data.documents import CompletedPrompt, Conversation, Document, RunningText, Tokens
from qtool.data.encoding import sequences
from qtool.data.reading import read_documents, split_column

__all__ = [
    "CompletedPrompt",
    "Conversation",
    "Document",
    "RunningText",
    "Tokens",
    "read_documents",
    "sequences",
    "split_column",
]
