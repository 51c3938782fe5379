"""Choosing calibration tokens: an equal share from each source, spread over the whole of it."""

import hashlib
import heapq
import json
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qtool.data import CompletedPrompt, Conversation, Document, Tokens, read_documents, sequences
from qtool.errors import InputError
from qtool.quantize.calibration import compact
from qtool.system.progress import Progress, silent
from qtool.tokenizers import Tokenizer

CORPUS = Path(__file__).parent / "corpus"
DEFAULT_LENGTH = 512

_LOCAL_FILE = "a local file"
_CHARACTERS_PER_TOKEN = 16  # This is an upper bound on the mean over a file.
_TOKENS_PER_INPUT = 8  # The default has this many tokens for each column of the widest Hessian.
_LEAST_DEFAULT_TOKENS = 32 << 10
_MOST_DEFAULT_TOKENS = 128 << 10


@dataclass(frozen=True)
class CalibrationSet:
    sequences: list[list[int]]
    files: list[str]
    """The names of the files and Hub data sets, for the terminal. It is empty for the shipped corpus."""
    seed: int
    spare: list[list[int]] = field(default_factory=list)
    """More sequences from the same sources, which only tuning reads."""
    is_compact: bool = False
    """Whether the sequences are the short and novel ones of `compact.py`."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def record(self) -> dict[str, Any]:
        """Return what an output says of its calibration."""
        return {
            "source": public_source(self.files) or "shipped corpus (model-written)",
            "sequences": len(self.sequences),
            "tokens": self.tokens,
            "seed": self.seed,
            "sha256": digest(self.sequences),
        }


def digest(token_ids: Sequence[list[int]]) -> str:
    return hashlib.sha256(json.dumps(token_ids).encode()).hexdigest()


def public_source(source: Any) -> Any:
    """Return a record's source without the names of local files, which a shared output must not reveal."""
    if not isinstance(source, list):
        return source
    return [name if _is_hub_name(str(name)) else _LOCAL_FILE for name in source]


def _is_hub_name(name: str) -> bool:
    """Tell a Hub data set from a local file, which is recorded without its folder and so has no slash."""
    return "/" in name.partition("#")[0] or re.fullmatch(r"(?i)wikitext([:#].*)?", name) is not None


def default_limit(widest: int, length: int) -> int:
    """Return how many sequences of `length` tokens suit a model whose widest linear has this many inputs."""
    tokens = min(max(_TOKENS_PER_INPUT * widest, _LEAST_DEFAULT_TOKENS), _MOST_DEFAULT_TOKENS)
    return math.ceil(tokens / length)


def choose(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    budget_sequences: int,
    length: int,
    seed: int,
    tasks: Sequence[str] = (),
    hub_token: str | None = None,
    progress: Progress = silent,
    *,
    spare_sequences: int = 0,
    is_compact: bool = False,
) -> CalibrationSet:
    """Choose up to `budget_sequences` x `length` tokens, from `files` and the Hub data sets in `tasks`.

    Long rows are cut. Short ones count for what they hold, so more than `budget_sequences` may be chosen.
    What the sources have left gives up to `spare_sequences` x `length` spare tokens. `is_compact` is for the
    shipped corpus, whose files then give their most novel sequences, and not random ones.
    """
    rng = random.Random(seed)
    spare_rng = random.Random(seed)  # With this apart, asking for spare tokens does not change the others.
    budget = budget_sequences * length
    spare_budget = spare_sequences * length
    part_characters = length * _CHARACTERS_PER_TOKEN  # A long text is read in parts of this size.
    # A sample this large could fill both budgets alone.
    sample_characters = (budget + spare_budget) * _CHARACTERS_PER_TOKEN
    paths = files if files or tasks else sorted(CORPUS.glob("*.jsonl"))
    sources = [(str(path), read_documents(path, part_characters)) for path in paths]
    for task in tasks:
        documents = _read_task(
            task,
            hub_token=hub_token,
            progress=progress,
            part_characters=part_characters,
            enough=sample_characters,
        )
        sources.append((task, documents))

    queues = []
    spare_queues = []
    for name, documents in sources:
        sample = _sample(documents, sample_characters, rng)
        surplus = _take_surplus(sample, budget * _CHARACTERS_PER_TOKEN)
        queue = _queue(sample, tokenizer, length=length, budget=budget, rng=rng)
        if not queue:
            raise InputError(f"{name} holds no text to calibrate on. Give a file or data set that does.")
        queues.append(queue)
        spare_queues.append(_queue(surplus, tokenizer, length=length, budget=spare_budget, rng=spare_rng))
    names = [*(path.name for path in files), *tasks]
    if is_compact:
        shares = [compact.SHARES.get(path.stem, 1) for path in paths]
        chosen = _take_shares(queues, budget, shares=shares, take=compact.NovelFirst())
    else:
        chosen = _take_shares(queues, budget)
    left = [more + queue for more, queue in zip(spare_queues, queues, strict=True)]
    spare = _take_shares(left, spare_budget)
    return CalibrationSet(chosen, names, seed, spare=spare, is_compact=is_compact)


def _take_shares(
    queues: list[list[list[int]]],
    budget: int,
    *,
    shares: Sequence[float] | None = None,
    take: Callable[[list[list[int]]], list[int]] = list.pop,
) -> list[list[int]]:
    """Take sequences until they hold `budget` tokens, each from the queue that is furthest behind its share.

    The shares are equal unless they are given.
    """
    shares = shares or [1] * len(queues)
    chosen = []
    given = [0.0] * len(queues)
    while budget and any(queues):
        index = min((index for index, queue in enumerate(queues) if queue), key=given.__getitem__)
        sequence = take(queues[index])[:budget]
        chosen.append(sequence)
        given[index] += len(sequence) / shares[index]
        budget -= len(sequence)
    return chosen


def _read_task(
    task: str, *, hub_token: str | None, progress: Progress, part_characters: int, enough: int
) -> Iterator[Document]:
    """Yield the documents of a data set's first files, until they hold `enough` characters."""
    from qtool.hub.datasets import Dataset

    name, mark, column = task.partition("#")
    dataset = Dataset(name)
    characters = 0
    for path in dataset.train_files(hub_token, progress):
        for document in read_documents(
            Path(f"{path}{mark}{column}"), part_characters, dataset.rows_are_lines
        ):
            characters += _size(document)
            yield document
        if characters >= enough:
            return


def _size(document: Document) -> int:
    """Return about how many characters the document takes to hold."""
    match document:
        case Tokens():
            return len(document.ids) * _CHARACTERS_PER_TOKEN
        case Conversation():
            parts = (document.messages, document.tools, document.variables)
            return sum(len(str(part)) for part in parts if part)
        case CompletedPrompt():
            return len(document.text)
    return len(str(document))


class _Candidate(NamedTuple):
    priority: float
    position: int
    size: int
    document: Document


def _sample(documents: Iterator[Document], characters: int, rng: random.Random) -> dict[int, Document]:
    """Return a uniform sample of about this size, keyed by position in the file, and in random order.

    This is reservoir sampling, whose memory does not grow with the file: each document draws a random
    priority, and the lowest ones are dropped.
    """
    heap: list[_Candidate] = []
    held = 0
    for position, document in enumerate(documents):
        candidate = _Candidate(
            priority=rng.random(), position=position, size=_size(document), document=document
        )
        heapq.heappush(heap, candidate)
        held += candidate.size
        while held - heap[0].size >= characters:
            held -= heapq.heappop(heap).size
    return {candidate.position: candidate.document for candidate in sorted(heap)}


def _take_surplus(sample: dict[int, Document], characters: int) -> dict[int, Document]:
    """Cut a sample to the one that `_sample` gives for a smaller size, and return the documents that went."""
    held = sum(map(_size, sample.values()))
    surplus = {}
    for position, document in list(sample.items()):  # The lowest priority comes first.
        held -= _size(document)
        if held < characters:
            break
        surplus[position] = sample.pop(position)
    return surplus


def _queue(
    sample: dict[int, Document], tokenizer: Tokenizer, *, length: int, budget: int, rng: random.Random
) -> list[list[int]]:
    """Return a source's sequences, to be taken from the end. Token ids that all fit keep their order."""
    is_tokenized = all(isinstance(document, Tokens) for document in sample.values())
    positions = sorted(sample) if is_tokenized else list(sample)
    pieces = [piece for position in positions for piece in sequences(sample[position], tokenizer, length)]
    if is_tokenized and sum(map(len, pieces)) <= budget:
        return pieces[::-1]
    rng.shuffle(pieces)
    return pieces
