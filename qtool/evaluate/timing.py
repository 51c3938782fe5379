"""Speed and memory, as measured."""

import random
import re
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from qtool.runtime.runners.base import Runner


@dataclass(frozen=True)
class Rates:
    """Speeds in tokens a second."""

    prefill: float
    decode: float


def measure(runner: Runner, prompt_tokens: int, new_tokens: int) -> Rates:
    """Time one prompt of random tokens, then single tokens after it. Sampling is not timed."""
    ids = random.Random(0).choices(range(runner.vocab_size), k=prompt_tokens + new_tokens)
    started = time.perf_counter()
    runner.advance_to_cpu(ids[:prompt_tokens], 0)
    prefilled = time.perf_counter()
    for position in range(prompt_tokens, len(ids)):
        runner.advance_to_cpu(ids[position : position + 1], position)
    finished = time.perf_counter()
    return Rates(prefill=prompt_tokens / (prefilled - started), decode=new_tokens / (finished - prefilled))


def median_rates(runner: Runner, prompt_tokens: int, new_tokens: int, *, repeats: int) -> Rates:
    """Return the medians of several runs, after one to warm up."""
    _warm_up, *runs = [measure(runner, prompt_tokens, new_tokens) for _ in range(repeats + 1)]
    return Rates(prefill=median(run.prefill for run in runs), decode=median(run.decode for run in runs))


def peak_memory() -> int:
    """Return the most bytes that this process has had resident."""
    # On Linux, getrusage would count the parent's peak from before exec, so /proc comes first.
    status = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    if match:
        return int(match[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # macOS counts bytes, and the others KiB.
