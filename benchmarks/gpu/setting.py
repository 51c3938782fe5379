"""What each step of run.py is given, and what it gives back."""

import json
import math
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import models
import torch
from torch import Tensor
from workers import Case

from qtool.kernels import selftest

PRESET = "cuda"

Rows = Mapping[str, Sequence[dict]]
"""The rows so far, by step."""


@dataclass(frozen=True)
class Setting:
    work: Path
    device: torch.device
    tiny: bool

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def config(self) -> dict:
        return models.TINY if self.tiny else models.LLAMA_3_8B

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu else torch.float16  # The interpreter cannot multiply bf16.


@dataclass(frozen=True)
class Step:
    """The cases touch the GPU only once a worker runs them."""

    cases: Sequence[Case]
    rehearsals: Sequence[Callable[[], object]] = ()
    """These run beforehand on all the cores, to compile the kernels and write the files of the cases."""
    compare: Callable[[dict, Rows], dict] = lambda row, rows: {}
    """This returns the columns that compare a row with earlier ones. It is not asked about a failure."""
    case_seconds: float = math.inf


def find(rows: Rows, step: str, **columns: object) -> dict | None:
    """Return a step's first row that has these columns, and did not fail."""
    matches = (row for row in rows.get(step, ()) if columns.items() <= row.items())
    return next((row for row in matches if not {"failure", "lacks"} & row.keys()), None)


def checked_distance(found: Tensor, expected: Tensor, *, slack: float = 1.0) -> float:
    """Return the worst row's relative distance, or raise if it passes `slack` times a self-test's limit."""
    distance = float(((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not distance <= slack * selftest.LIMIT:
        raise ArithmeticError(f"it is {distance:.0%} off plain torch")
    return distance


def run_qtool(setting: Setting, *arguments: object) -> dict:
    """Return the command line's result. What it says on the way goes to the log."""
    command = [sys.executable, "-P", "-m", "qtool", *map(str, arguments)]
    done = subprocess.run([*command, "--device", str(setting.device), "--json"], stdout=subprocess.PIPE)
    if not done.stdout:
        raise RuntimeError(f"qtool {arguments[0]} ended with status {done.returncode}. See log.txt.")
    result = json.loads(done.stdout)
    if not result["ok"]:
        raise RuntimeError(result["error"]["message"])
    return result
