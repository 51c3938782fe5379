"""Choosing calibration tokens: an equal share from each file, spread over the whole of it."""

import hashlib
import heapq
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtool.documents import Document, encode, read_documents
from qtool.errors import InputError
from qtool.tokenizers import Tokenizer

CORPUS = Path(__file__).parent / "corpus"
DEFAULT_LIMIT = 128
DEFAULT_LENGTH = 512

_CHARACTERS = 16  # a token's, at the very most, on average over a file


@dataclass(frozen=True)
class Calibration:
    sequences: list[list[int]]
    files: list[str]  # empty for the shipped corpus
    seed: int

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def record(self) -> dict[str, Any]:
        return {
            "source": self.files or "shipped corpus (model-written)",
            "sequences": len(self.sequences),
            "tokens": self.tokens,
            "seed": self.seed,
            "sha256": hashlib.sha256(json.dumps(self.sequences).encode()).hexdigest(),
        }


def choose(files: Sequence[Path], tokenizer: Tokenizer, limit: int, length: int, seed: int) -> Calibration:
    """Up to limit x length tokens. Long rows are cut to `length`; short ones count for what they hold."""
    rng = random.Random(seed)
    left = limit * length
    queues = []
    for path in files or sorted(CORPUS.glob("*.jsonl")):
        documents = _sample(read_documents(path, length * _CHARACTERS), left * _CHARACTERS, rng)
        pieces = [piece for document in documents for piece in _pieces(document, tokenizer, length)]
        if not pieces:
            raise InputError(f"{path} holds no text to calibrate on. Give a file that does.")
        rng.shuffle(pieces)
        queues.append(pieces)
    sequences = []
    taken = [0] * len(queues)
    while left and (open_queues := [index for index, queue in enumerate(queues) if queue]):
        index = min(open_queues, key=taken.__getitem__)
        sequences.append(queues[index].pop()[:left])
        taken[index] += len(sequences[-1])
        left -= len(sequences[-1])
    return Calibration(sequences, [path.name for path in files], seed)


def _sample(documents: Iterator[Document], characters: int, rng: random.Random) -> list[Document]:
    """A uniform sample of about this size, in memory that does not grow with the file."""
    heap: list[tuple[float, int, int, Document]] = []
    held = 0
    for index, document in enumerate(documents):
        size = len(str(document))
        heapq.heappush(heap, (rng.random(), index, size, document))
        held += size
        while held - heap[0][2] >= characters:
            held -= heapq.heappop(heap)[2]
    return [document for *_, document in sorted(heap)]


def _pieces(document: Document, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    ids, step = encode(document, tokenizer), max(1, length - len(tokenizer.prefix))
    return [(tokenizer.prefix + ids[start : start + step])[-length:] for start in range(0, len(ids), step)]
