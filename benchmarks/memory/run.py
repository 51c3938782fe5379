"""Peak memory on random checkpoints of real widths, beside what --dry-run foresaw. Linux only.

A peak is the larger of the command's own, and of the sum over it and its children, sampled every 50 ms.
This process never imports torch, since a child's peak starts from its parent's.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

FEW = {"calibration_limit": 2, "calibration_seq_length": 512}  # one whole batch
SPECS = {
    "rtn": {"linear:int4": {"groupsize": 32}},
    "rtn+tables": {"linear:int4": {"groupsize": 32}, "embedding": {"bitwidth": 8, "groupsize": 32}},
    "hqq": {"linear:hqq": {}},
    "fp8": {"linear:fp8": {}},
    "fp8-static": {"linear:fp8": {"activations": "static", **FEW}},
    "smoothquant": {"linear:int8-sq": FEW},
    "gptq": {"linear:int4-gptq": FEW},
    "awq": {"linear:int4-awq": FEW},
    "auto": {"linear:auto": {"bits": 4.5, "method": "rtn", **FEW}},
}
RUNS = [  # shape, blocks, spec, and a format to export if any
    *(f"135M:{blocks}:{name}" for name in SPECS for blocks in (4, 40)),
    *(f"8B:1:{name}" for name in ("fp8", "fp8-static", "gptq", "awq")),
    *(f"8B:1:rtn+tables:{format}" for format in ("gptq", "gguf", "hf", "pte")),
    *("8B:32:rtn", "8B:32:rtn+tables:so", "70B:1:gptq"),
]


def _resident(pid: int) -> int:
    with suppress(OSError, TypeError):
        children = [
            c for task in Path(f"/proc/{pid}/task").iterdir() for c in (task / "children").read_text().split()
        ]
        own = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
        return 1024 * own + sum(_resident(int(child)) for child in children)
    return 0


def qtool(work: Path, *arguments: object) -> dict:
    """Its JSON, with the peak and the time."""
    command = [sys.executable, "-m", "qtool", *map(str, arguments), "--json"]
    started = time.time()
    peak = 0
    out = work / f"{os.getpid()}.json"
    with out.open("w") as stdout:
        process = subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL)
        while True:
            ended_pid, _, usage = os.wait4(process.pid, os.WNOHANG)
            if ended_pid:
                break
            peak = max(peak, _resident(process.pid))
            time.sleep(0.05)
    found = json.loads(out.read_text() or '{"error": "killed"}')
    out.unlink()
    if "error" in found:
        sys.exit(f"{' '.join(command)}: {found['error']}")
    return found | {"peak": max(peak, 1024 * usage.ru_maxrss), "wall": time.time() - started}


def measure(work: Path, run: str, extra: list[str]) -> str:
    shape, blocks, spec, *format = run.split(":")
    model = work / f"{shape}-{blocks}"
    if not (model / "config.json").exists():
        subprocess.run(
            [sys.executable, Path(__file__).with_name("models.py"), model, shape, blocks], check=True
        )
    folder = work / run.replace(":", "-")
    folder.mkdir(exist_ok=True)
    command = ["export", "--format", *format] if format else ["quantize"]
    command += [model, "--quant", json.dumps(SPECS[spec]), "--device", "cpu", "-o", folder / "out", *extra]
    ahead = qtool(work, *command, "--dry-run")
    done = qtool(work, *command)
    row = [
        run,
        f"{done['peak'] / 2**20:.0f}",
        f"{ahead['host_memory_bytes'] / done['peak'] - 1:+.0%}",
        f"{done['size_bytes'] / 2**20:.0f}",
        f"{ahead['estimated_bytes'] / done['size_bytes'] - 1:+.2%}",
        f"{done['wall']:.0f} ({ahead['seconds']})",
    ]
    if format in (["so"], ["pte"]):
        ran = qtool(work, "generate", folder / "out", "--prompt", "Hello", "--max-new-tokens", 8)
        row.append(f"generates {ran['samples'][0]['tokens']} in {ran['peak'] / 2**20:.0f} MiB")
    shutil.rmtree(folder)
    return f"| {' | '.join(row)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to qtool.")
    parser.add_argument("runs", nargs="*", default=RUNS, help="Such as 8B:1:gptq or 8B:32:rtn:so.")
    parser.add_argument("--work", type=Path, default=Path("build/memory"), help="Needs 45 GB.")
    given, extra = parser.parse_known_args()
    given.work.mkdir(parents=True, exist_ok=True)
    print("| Run | Peak MiB | Foreseen | MiB | Foreseen | Seconds (foreseen) |\n" + "|---" * 6 + "|")
    for run in given.runs:
        print(measure(given.work, run, extra), flush=True)


if __name__ == "__main__":
    main()
