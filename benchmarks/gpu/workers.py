"""Runs cases in worker processes, so that one which fails, crashes or hangs loses only its own row.

After an illegal address a process can run nothing more on its GPU, so a worker is replaced after any failure.
Workers are forked, which saves importing torch again. So the parent must never use the GPU itself.
"""

import gc
import logging
import logging.handlers
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from qtool.errors import cause_in

_SECONDS_TO_DIE = 5  # A process that is stuck in the driver may outlive SIGKILL.


@dataclass(frozen=True, eq=False)
class Case:
    """One row of results: `labels` are its first columns, and `run` returns the others, or raises.

    `run` may also return a list, for several rows.
    """

    labels: dict
    run: Callable[[], dict | list[dict]]
    spoils_process: bool = False
    """Whether it leaves things behind that would mislead a later case."""
    may_warn: bool = True
    """If not, a warning of qtool's is its failure."""


def _rows_of(case: Case) -> list[dict]:
    """Run a case. Whatever qtool warns of meanwhile, such as a fallback, goes in its first row."""
    warnings = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("qtool").addHandler(warnings)
    try:
        outcome = case.run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A kernel's fault must not be laid on the next case.
            gc.collect()
            torch.cuda.empty_cache()  # Other workers may need the memory.
    except Exception as error:
        os.write(2, f"{case.labels} failed:\n{traceback.format_exc()}".encode())
        outcome = {"failure": cause_in(str(error)) or repr(error)}
    logging.getLogger("qtool").removeHandler(warnings)
    rows = outcome if isinstance(outcome, list) else [outcome]
    if warnings.buffer:
        column = "warnings" if case.may_warn or "failure" in rows[0] else "failure"
        rows[0] = rows[0] | {column: " ".join(record.getMessage() for record in warnings.buffer)}
    return rows


def _serve(cases: Sequence[Case], connection: Connection, log: Path, threads: int) -> None:
    os.setsid()  # The programs that a case starts can then be stopped with it.
    torch.set_num_threads(threads)
    gc.freeze()  # The collection after each case then passes over all that the parent has imported.
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    while True:
        connection.send(_rows_of(cases[connection.recv()]))


class _Worker:
    def __init__(self, cases: Sequence[Case], log: Path, threads: int) -> None:
        self.cases = cases
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_serve, args=(cases, theirs, log, threads))
        self.process.start()
        theirs.close()

    def begin(self, index: int, seconds: float) -> None:
        self.case = self.cases[index]
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds
        with suppress(ConnectionError):  # If it has died meanwhile, `outcome` says so.
            self.connection.send(index)

    def outcome(self) -> list[dict] | None:
        """The rows that its case gave, or None while that is still running."""
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join(_SECONDS_TO_DIE)
                return [{"failure": f"its process ended with status {self.process.exitcode}"}]
        if time.monotonic() >= self.deadline:
            return [{"failure": f"stopped after {self.seconds:.0f} s"}]
        return None

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # It may not have its own group yet.

    def stop(self) -> None:
        self.kill()
        self.process.join(_SECONDS_TO_DIE)
        self.connection.close()


def run_cases(
    cases: Sequence[Case], *, workers: int, seconds: float, case_seconds: float = math.inf, log: Path
) -> Iterator[tuple[Case, dict]]:
    """Yield each case with its row, as it ends. All have `seconds` together, and each `case_seconds`."""
    deadline = time.monotonic() + seconds
    threads = max(1, torch.get_num_threads() // workers)
    waiting = deque(range(len(cases)))
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while True:
            left = deadline - time.monotonic()
            while waiting and len(busy) < workers and left > 0:
                busy.append(idle.pop() if idle else _Worker(cases, log, threads))
                busy[-1].begin(waiting.popleft(), min(case_seconds, left))
            if not busy:
                break
            soonest = min(worker.deadline for worker in busy)
            wait([worker.connection for worker in busy], timeout=soonest - time.monotonic())
            for worker in list(busy):
                rows = worker.outcome()
                if rows is None:
                    continue
                busy.remove(worker)
                if worker.case.spoils_process or any("failure" in row for row in rows):
                    worker.stop()
                else:
                    idle.append(worker)
                for row in rows:
                    yield worker.case, worker.case.labels | row
    finally:
        for worker in idle + busy:
            worker.kill()  # They then give back their memory side by side.
        for worker in idle + busy:
            worker.stop()
    for index in waiting:
        yield cases[index], cases[index].labels | {"failure": "not run, since the step's time was used up"}
