"""Runs a `.so` through its C interface, in a fresh process that has no torch unless the file links to it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qtool.errors import cause_in
from qtool.export.aoti.c_interface import needs_libtorch
from qtool.export.verify.plain_torch import Call


class DidNotRunError(Exception):
    """The process failed. The message is its cause."""


def run(path: Path, calls: list[Call], *, work: Path, device: torch.device) -> Tensor:
    """Return the logits of all the calls, flattened. Each has one row of tokens, or one token in each row."""
    links_to_torch = needs_libtorch(path)
    request = {
        "needs_libtorch": links_to_torch,
        "threads": torch.get_num_threads(),
        "gpu": device.index or 0,
        "calls": [
            {"tokens": tokens.flatten().tolist(), "start": int(input_pos[0]), "rows": len(tokens)}
            for tokens, input_pos in calls
        ],
    }
    request_file = work / "request.json"
    request_file.write_text(json.dumps(request))
    logits_file = work / "logits.bin"
    # With -S, no installed package can be imported. With -P, the modules beside the script cannot hide any.
    python = [sys.executable, "-P"] if links_to_torch else [sys.executable, "-P", "-S"]
    arguments = [Path(__file__).with_name("c_process.py"), path.absolute(), request_file, logits_file]
    process = subprocess.run(
        [*python, *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        raise DidNotRunError(cause_in(process.stderr) or f"exit status {process.returncode}")
    return torch.from_numpy(np.fromfile(logits_file, np.float32))
