"""Choosing calibration tokens: an equal share from each source, spread over the whole of it."""

import hashlib
import heapq
import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtool.data import Completion, Conversation, Document, Tokens, read_documents, sequences
from qtool.errors import InputError
from qtool.system.progress import Progress, silent
from qtool.tokenizers import Tokenizer

CORPUS = Path(__file__).parent / "corpus"
DEFAULT_LENGTH = 512

_LOCAL_FILE = "a local file"
_CHARACTERS = 16  # a token's, at the very most, on average over a file


@dataclass(frozen=True)
class CalibrationSet:
    sequences: list[list[int]]
    files: list[str]
    """The names of the files and Hub data sets, for the terminal. It is empty for the shipped corpus."""
    seed: int

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def record(self) -> dict[str, Any]:
        """What an output says of its calibration."""
        return {
            "source": public_source(self.files) or "shipped corpus (model-written)",
            "sequences": len(self.sequences),
            "tokens": self.tokens,
            "seed": self.seed,
            "sha256": hashlib.sha256(json.dumps(self.sequences).encode()).hexdigest(),
        }


def public_source(source: Any) -> Any:
    """A record's source without the names of local files, which an output that is shared must not reveal."""
    if not isinstance(source, list):
        return source
    return [name if _is_hub_name(str(name)) else _LOCAL_FILE for name in source]


def _is_hub_name(name: str) -> bool:
    """A file is known by its last part alone, which holds no slash."""
    return "/" in name.partition("#")[0] or re.fullmatch(r"(?i)wikitext([:#].*)?", name) is not None


def default_limit(widest: int, length: int) -> int:
    """Sequences enough for 8 tokens an input of the widest layer, from 32K to 128K tokens."""
    return -(-min(max(8 * widest, 1 << 15), 1 << 17) // length)


def choose(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    limit: int,
    length: int,
    seed: int,
    tasks: Sequence[str] = (),
    token: str | None = None,
    progress: Progress = silent,
) -> CalibrationSet:
    """Up to limit x length tokens. Long rows are cut to `length`; short ones count for what they hold.

    `tasks` names Hub data sets, and `token` is the Hub's.
    """
    rng = random.Random(seed)
    left = limit * length
    part, enough = length * _CHARACTERS, left * _CHARACTERS
    paths = files if files or tasks else sorted(CORPUS.glob("*.jsonl"))
    sources = [(str(path), read_documents(path, part)) for path in paths]
    sources += [(task, _read_task(task, token, progress, part, enough)) for task in tasks]
    queues = [
        _queue(name, _sample(each, enough, rng), tokenizer, length, left, rng) for name, each in sources
    ]
    chosen = []
    taken = [0] * len(queues)
    while left and (open_queues := [index for index, queue in enumerate(queues) if queue]):
        index = min(open_queues, key=taken.__getitem__)
        chosen.append(queues[index].pop()[:left])
        taken[index] += len(chosen[-1])
        left -= len(chosen[-1])
    return CalibrationSet(chosen, [*(path.name for path in files), *tasks], seed)


def _read_task(
    task: str, token: str | None, progress: Progress, part: int, enough: int
) -> Iterator[Document]:
    """The documents of a data set's first files. The next file is fetched only while they are too few."""
    from qtool.hub.datasets import Dataset

    name, mark, column = task.partition("#")
    dataset = Dataset(name)
    for path in dataset.train_files(token, progress):
        for document in read_documents(Path(f"{path}{mark}{column}"), part, dataset.rows_are_lines):
            enough -= _size(document)
            yield document
        if enough <= 0:
            return


def _size(document: Document) -> int:
    """About how many characters the document takes to hold."""
    match document:
        case Tokens():
            return len(document.ids) * _CHARACTERS
        case Conversation():
            parts = (document.messages, document.tools, document.variables)
            return sum(len(str(part)) for part in parts if part)
        case Completion():
            return len(document.text)
    return len(str(document))


def _sample(documents: Iterator[Document], characters: int, rng: random.Random) -> dict[int, Document]:
    """A uniform sample of about this size, by place in the file, in memory that does not grow with it."""
    heap: list[tuple[float, int, int, Document]] = []
    held = 0
    for index, document in enumerate(documents):
        size = _size(document)
        heapq.heappush(heap, (rng.random(), index, size, document))
        held += size
        while held - heap[0][2] >= characters:
            held -= heapq.heappop(heap)[2]
    return {index: document for _, index, _, document in sorted(heap)}


def _queue(
    name: str, sample: dict[int, Document], tokenizer: Tokenizer, length: int, budget: int, rng: random.Random
) -> list[list[int]]:
    """A source's sequences, to be taken from the end. Given ids that all fit keep their order."""
    given = all(isinstance(document, Tokens) for document in sample.values())
    order = sorted(sample) if given else sample
    pieces = [piece for index in order for piece in sequences(sample[index], tokenizer, length)]
    if not pieces:
        raise InputError(f"{name} holds no text to calibrate on. Give a file or data set that does.")
    if given and sum(map(len, pieces)) <= budget:
        return pieces[::-1]
    rng.shuffle(pieces)
    return pieces
