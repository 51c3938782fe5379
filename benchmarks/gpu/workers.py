"""Runs cases in worker processes, so that one which fails, crashes or hangs loses only its own row.

After an illegal address a process can run nothing more on its GPU, so a worker is replaced after any failure.
Workers are forked, which saves importing torch again. So the parent must never use the GPU itself.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from qtool.errors import cause_in


@dataclass(frozen=True)
class Case:
    """One row of results: `labels` are its first columns, and `run` returns the others, or raises."""

    labels: dict
    run: Callable[[], dict]


def _serve(cases: Sequence[Case], connection: Connection, log: Path) -> None:
    os.setsid()  # The programs that a case starts can then be stopped with it.
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    while True:
        case = cases[connection.recv()]
        try:
            connection.send(case.run())
        except Exception as error:
            with log.open("a") as file:
                file.write(f"{case.labels} failed:\n{traceback.format_exc()}")
            connection.send({"failure": cause_in(str(error)) or repr(error)})


class _Worker:
    def __init__(self, cases: Sequence[Case], log: Path) -> None:
        self.cases = cases
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(cases, theirs, log))
        self.process.start()
        theirs.close()

    def begin(self, index: int, seconds: float) -> None:
        self.case = self.cases[index]
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds
        self.connection.send(index)

    def outcome(self) -> dict | None:
        """The columns that its case gave, or None while that is still running."""
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join(5)
                return {"failure": f"its process ended with status {self.process.exitcode}"}
        if time.monotonic() >= self.deadline:
            return {"failure": f"stopped after {self.seconds:.0f} s"}
        return None

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # It may not have its own group yet.
        self.process.join()
        self.connection.close()


def run_cases(
    cases: Sequence[Case], *, workers: int, seconds: float, case_seconds: float, log: Path
) -> Iterator[dict]:
    """One row for each case, as it ends. All have `seconds` together, and each at most `case_seconds`."""
    deadline = time.monotonic() + seconds
    waiting = deque(range(len(cases)))
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while True:
            left = deadline - time.monotonic()
            while waiting and len(busy) < workers and left > 0:
                busy.append(idle.pop() if idle else _Worker(cases, log))
                busy[-1].begin(waiting.popleft(), min(case_seconds, left))
            if not busy:
                break
            soonest = min(worker.deadline for worker in busy)
            wait([worker.connection for worker in busy], timeout=soonest - time.monotonic())
            for worker in list(busy):
                outcome = worker.outcome()
                if outcome is None:
                    continue
                busy.remove(worker)
                if "failure" in outcome:
                    worker.stop()
                else:
                    idle.append(worker)
                yield worker.case.labels | outcome
    finally:
        for worker in idle + busy:
            worker.stop()
    for index in waiting:
        yield cases[index].labels | {"failure": "not run, since the step's time was used up"}
