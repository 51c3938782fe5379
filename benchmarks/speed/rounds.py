"""The entrants, and their turns. Only one process runs at a time."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from commands import Held, note
from workload import Test

OURS = ["so", "folder"]
BASELINES = ["bf16", "torch-int4"]
LLAMA = "llama.cpp"

WORKER = Path(__file__).with_name("worker.py")


@dataclass
class Turn:
    test: str
    entrant: str
    rounds: int
    take: Callable[[], Any]


def worker_turns(
    entrant: str,
    path: Path,
    tests: dict[str, Test],
    rounds: int,
    threads: int,
    vocabulary: int,
    stack: ExitStack,
) -> list[Turn]:
    """Each depth has its own process, because a test at a lower one would make it forget its cache."""
    turns = []
    for depth in {test.depth for test in tests.values()}:
        served = {name: test for name, test in tests.items() if test.depth == depth}
        length = depth + max(test.tokens for test in served.values())
        worker = Held(sys.executable, WORKER, entrant, path, threads, length, vocabulary)
        stack.enter_context(closing(worker))
        turns += [
            Turn(name, entrant, rounds, partial(worker.answer, asdict(t))) for name, t in served.items()
        ]
    return turns


def interleave(turns: list[Turn]) -> dict[str, dict[str, list]]:
    """Each round's results, by test and entrant. Every other round runs backwards, to cancel a drift."""
    results: dict[str, dict[str, list]] = {}
    for done in range(max((turn.rounds for turn in turns), default=0)):
        for turn in reversed(turns) if done % 2 else turns:
            if done < turn.rounds:
                result = turn.take()
                results.setdefault(turn.test, {}).setdefault(turn.entrant, []).append(result)
                shown = f"{result:.1f} tokens/s" if isinstance(result, float) else result
                note(f"Round {done + 1}, {turn.test}, {turn.entrant}: {shown}")
    return results
