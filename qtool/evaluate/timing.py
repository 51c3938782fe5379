"""Speed and memory, as measured."""

import random
import re
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from qtool.runtime.runners.base import Runner


@dataclass(frozen=True)
class Rates:
    """Tokens a second."""

    prefill: float
    decode: float


def measure(runner: Runner, prompt_tokens: int, new_tokens: int) -> Rates:
    """One prompt of random tokens, then single tokens after it. Sampling is not timed."""
    ids = random.Random(0).choices(range(runner.vocab_size), k=prompt_tokens + new_tokens)
    started = time.perf_counter()
    runner.feed(ids[:prompt_tokens], 0)
    prefilled = time.perf_counter()
    for position in range(prompt_tokens, len(ids)):
        runner.feed(ids[position : position + 1], position)
    return Rates(prompt_tokens / (prefilled - started), new_tokens / (time.perf_counter() - prefilled))


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    status = Path("/proc/self/status")  # getrusage would count the parent's peak from before exec
    if status.exists() and (match := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
