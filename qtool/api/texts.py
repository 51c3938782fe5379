"""Cutting the user's text files into windows, and scoring a model on them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING

from qtool.errors import InputError
from qtool.evaluate.windows import WindowFile
from qtool.system.progress import Progress

if TYPE_CHECKING:
    from qtool.data import Document
    from qtool.evaluate.scores import Window
    from qtool.runtime.runners.base import Runner
    from qtool.tokenizers import Tokenizer

TEXT_LENGTH = 512  # By default, a window of a text has this many tokens.

Windows = WindowFile | list[list[int]]


def documents_of(file: Path) -> Iterator["Document"]:
    """Return a file's documents. The first is read at once, so a bad file need not wait for a model."""
    from qtool.data import read_documents

    documents = read_documents(file)
    return chain(list(islice(documents, 1)), documents)


def windows_of(
    file: Path,
    documents: Iterable["Document"],
    tokenizer: "Tokenizer",
    *,
    length: int,
    limit: int | None,
    scratch: IO[bytes],
) -> WindowFile:
    from qtool.data import sequences

    pieces = (ids for document in documents for ids in sequences(document, tokenizer, length))
    # A piece of one token has nothing to predict.
    windows = WindowFile((ids for ids in pieces if len(ids) > 1), limit, scratch)
    if not windows:
        raise InputError(f"{file} holds too little text to predict any token. Give a longer one.")
    return windows


def score_texts(
    texts: Mapping[str, Windows], runner: "Runner", reference: "Runner | None", *, progress: Progress
) -> dict[str, list["Window"]]:
    from qtool.evaluate.scores import score

    scored: dict[str, list[Window]] = {name: [] for name in texts}
    total = sum(map(len, texts.values()))
    done = 0
    for name, windows in texts.items():
        for ids in windows:
            progress("Evaluating", done, total)
            scored[name].append(score(runner, ids, reference))
            done += 1
    if total:
        progress("Evaluating", total, total)
    return scored
