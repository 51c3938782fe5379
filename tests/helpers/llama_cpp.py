"""llama.cpp as the judge of a GGUF. Its programs are looked for on the path."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not installed")
_SOURCE = os.environ.get("QTOOL_TEST_LLAMA_CPP_SOURCE")
needs_converter = pytest.mark.skipif(not _SOURCE, reason="QTOOL_TEST_LLAMA_CPP_SOURCE is not set")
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


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def convert(jobs):
    """Run llama.cpp's converter. Each job is a folder, the file to write in float32, and any other flags."""
    script = Path(__file__).parent / "others/run_llama_cpp_converter.py"
    lines = [
        [str(folder), "--outfile", str(file), "--outtype", "f32", *flags] for folder, file, *flags in jobs
    ]
    call(sys.executable, script, _SOURCE, *map(json.dumps, lines))


def quantize(source, path, name, *flags):
    call("llama-quantize", *flags, source, path, name, 1)
    return Path(path)


def tokenize(path, text):
    return json.loads(call("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable"))


def run(path, text):
    """Return llama.cpp's tokens for the text, and its logits after the last of them."""
    call("llama-debug", "-m", path, "-p", text, *_OPTIONS)
    stem = f"data/llamacpp-{Path(path).stem}"
    ids = np.fromfile(f"{stem}-tokens.bin", np.int32).tolist()
    return ids, torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32))
