"""The step that runs some self-tests under NVIDIA's compute-sanitizer.

Its racecheck sees races in shared memory only. Those between blocks, or between a dependent launch and the
one before it, show as wrong logits in the step `decoders`, if at all.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

import correctness
from setting import Setting, Step
from workers import Case

from qtool.errors import cause_in
from qtool.kernels.gpu import toolkit

PROGRAM = "compute-sanitizer"
_INT4 = str(correctness.INT4[0])
_WATCHED = [
    ("racecheck", "cuda", _INT4),
    ("racecheck", "cuda fused", _INT4),
    ("racecheck", "cuda experts", _INT4),
    ("racecheck", "ops", "plain"),
    ("memcheck", "cuda", _INT4),
    ("memcheck", "cuda experts", _INT4),
    ("memcheck", "ops", "plain"),
    ("synccheck", "cuda", _INT4),
]
_TORCHS_KERNELS = "kns=2at6native"  # This is how their mangled names begin.


def _find() -> str | None:
    home = toolkit.find_home()
    return shutil.which(PROGRAM) or (home and shutil.which(PROGRAM, path=home / "bin"))


def outcome_of(output: str, status: int) -> dict:
    """Judge what the sanitizer printed. Without its summary, it has not run to the end."""
    if re.search(r"^=+ (Error: )?Device not supported", output, re.MULTILINE):
        return {"lacks": "the sanitizer does not support this device"}
    summary = re.search(r"^=+ (?:RACECHECK|ERROR) SUMMARY: ((\d+) .*)$", output, re.MULTILINE)
    if summary and int(summary[2]):
        return {"failure": f"{summary[1]}. See log.txt."}
    if status or not summary:
        others = "\n".join(line for line in output.splitlines() if " SUMMARY: " not in line)
        return {"failure": cause_in(others) or f"it ended with status {status}"}
    return {"found": summary[1]}


def _watch(tool: str, kernel: str, case: str) -> dict:
    options = ["--tool", tool, "--print-limit", "20", "--kernel-name-exclude", _TORCHS_KERNELS]
    # Libraries ask the driver things that may fail, and that is no fault.
    options += ["--report-api-errors", "no"]
    command = [_find(), *options, sys.executable, correctness.__file__, kernel, case]
    # Each tensor then has an allocation of its own, whose ends the sanitizer knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=environment, text=True, errors="replace", **pipes)
    print(f"{tool} of {kernel}, {case}:\n{done.stdout}", file=sys.stderr, flush=True)
    return outcome_of(done.stdout, done.returncode)


def races(setting: Setting) -> Step:
    if not setting.on_gpu or not _find():
        lacking = f"a GPU, and the CUDA toolkit's {PROGRAM}"
        return Step([Case({"tool": PROGRAM}, lambda: {"lacks": lacking})])
    columns = ("tool", "kernel", "case")
    return Step([Case(dict(zip(columns, each, strict=True)), partial(_watch, *each)) for each in _WATCHED])
