"""Where the time of a token goes, by torch's profiler."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.gpu.launch import Launch

IDLE = "nothing running"
_LONGEST_NAME = 60


class Span(NamedTuple):
    """One kernel or copy, in microseconds."""

    start: float
    end: float
    name: str


def record(work: Callable[[], object], device: torch.device) -> list[Span]:
    kind = device.type.upper()
    synchronize = getattr(torch, device.type).synchronize
    synchronize(device)
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
        work()
        synchronize(device)
    events = [event for event in profiler.events() if event.device_type.name == kind]
    if not events:
        raise RuntimeError("torch's profiler recorded no kernel. It needs CUPTI, and leave to use it.")
    return sorted(Span(event.time_range.start, event.time_range.end, event.name) for event in events)


def _label(launch: Launch) -> str:
    """One kernel runs all the products, which the size of its largest argument tells apart."""
    largest = max(argument.nbytes for argument in launch.arguments if isinstance(argument, Tensor))
    return f"{launch.kernel}, {largest / 1e6:.1f} MB"


def by_kernel(spans: Sequence[Span], program: Sequence[Launch], *, tokens: int) -> list[dict]:
    """Return a row for the whole token, and one for each kernel. `spans` are in order, and run `program`.

    A kernel that starts early is charged only from the end of the one before, so the rows add up.
    """
    launches: Counter[str] = Counter()
    charged: Counter[str] = Counter()
    matched = 0
    busy_until = spans[0].start
    for span in spans:
        label = span.name[:_LONGEST_NAME]
        expected = program[matched % len(program)] if program else None
        if expected and span.name == expected.kernel.rpartition(".")[2]:
            label = _label(expected)
            matched += 1
        launches[label] += 1
        charged[IDLE] += max(span.start - busy_until, 0)
        charged[label] += max(span.end - max(span.start, busy_until), 0)
        busy_until = max(busy_until, span.end)
    whole = charged.total()
    rows = [{"kernel": "all", "launches": len(spans) / tokens, "us": whole / tokens}]
    for label, taken in charged.most_common():
        row = {
            "kernel": label,
            "launches": launches[label] / tokens,
            "us": taken / tokens,
            "share": taken / whole,
        }
        rows.append(row | ({"us each": taken / launches[label]} if launches[label] else {}))
    return rows
