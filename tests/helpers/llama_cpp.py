"""llama.cpp as the judge of a GGUF. Its programs are looked for on the path."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not installed")
_OPTIONS = [
    "-t",
    "1",
    "-c",
    "256",
    "-fa",
    "off",
    "--no-escape",
    "--save-logits",
    "--logits-output-dir",
    "data",
]


def run(path, text):
    """Return llama.cpp's tokens for the text, and its logits after the last of them."""
    command = ["llama-debug", "-m", path, "-p", text, *_OPTIONS]
    done = subprocess.run(command, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    stem = f"data/llamacpp-{Path(path).stem}"
    ids = np.fromfile(f"{stem}-tokens.bin", np.int32).tolist()
    return ids, torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32))
