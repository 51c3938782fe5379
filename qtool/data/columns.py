"""The names of the columns that trainers use, and whether a table's columns make a document."""

from collections.abc import Iterable
from itertools import chain

from qtool.errors import InputError, suggestion

WHOLE_DOCUMENTS = ("messages", "text", "conversations", "input_ids", "conversation", "segments")
"""Each of these holds a whole document. The first that a row fills is read."""

REQUESTS_AND_ANSWERS = (
    ("prompt", "completion"),
    ("prompt", "chosen"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("instruction", "chosen"),
    ("prompt", "response"),
    ("prompt", "output"),
    ("question", "chosen"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("problem", "solution"),
    ("input", "output"),
)
"""A row that has no whole document is read as the first of these pairs that it fills."""

_ENOUGH_ALONE = ("chosen", "prompt")
_SUPPORTING = (
    "attention_mask",
    "chat_template_kwargs",
    "context",
    "documents",
    "history",
    "system",
    "system_prompt",
    "tools",
)

KNOWN_COLUMNS = frozenset(chain(WHOLE_DOCUMENTS, _SUPPORTING, *REQUESTS_AND_ANSWERS))
"""A row's document is made from these columns and no others, unless the user names one."""


def has_document(names: Iterable[str], column: str | None = None) -> bool:
    """Return whether rows with these columns may be read. `column` is the one that the user named."""
    names = {name.lower() for name in names}
    if column is not None:
        return column.lower() in names
    if names.intersection(WHOLE_DOCUMENTS + _ENOUGH_ALONE):
        return True
    return any(names.issuperset(pair) for pair in REQUESTS_AND_ANSWERS)


def is_read(name: str, column: str | None) -> bool:
    """Return whether the column called `name` can bear on a document."""
    return name.lower() in KNOWN_COLUMNS or name.lower() == (column or "").lower()


def no_document_error(where: object, names: Iterable[str], column: str | None) -> InputError:
    names = list(names)
    has_columns = f"{where} has the columns {names!s:.400}"
    if column is not None:
        return InputError(f"{has_columns}, and no '{column}'.{suggestion(column, names)} Name one of them.")
    return InputError(
        f"{has_columns}, and none that qtool knows, such as text, messages, or prompt and completion. "
        "Name the one to read after the file or data set, as in data.csv#body."
    )
