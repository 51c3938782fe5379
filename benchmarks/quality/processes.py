"""Running work in other processes.

A child's peak memory starts from its parent's, so the parent must never import torch or hold a model.
"""

import importlib
import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def _call(module: str, function: str, *arguments: object) -> Any:
    return getattr(importlib.import_module(module), function)(*arguments)


def apart(module: str, function: str, *arguments: object) -> Any:
    """module.function(*arguments), imported and called in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, module, function, *arguments).result()


def measure(command: list, folder: Path) -> tuple[str, dict[str, float]]:
    """A command's stdout and what it cost, from start to exit. It runs in `folder`, and logs there."""
    out = folder / "stdout.log"
    log = folder / "stderr.log"
    with out.open("w") as stdout, log.open("w") as stderr:
        started = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=folder
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if code := os.waitstatus_to_exitcode(status):
        raise RuntimeError(f"exit {code}; see {out} and {log.name}")
    return out.read_text(), {
        "wall_seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * 1024,
    }
