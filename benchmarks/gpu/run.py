"""The first run on a GPU: correctness, kernel timings, and GPTQ, decode and export at Llama-3-8B's shape.

    python benchmarks/gpu/run.py [--toy] [--only STEP,...] [--work FOLDER]

It needs no network and ends within 8 minutes. Each step has its own process and time limit, so one that fails
leaves the rest. --toy runs tiny sizes on the CPU, where the figures mean nothing. Needs 20 GB of disk.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from qtool.errors import cause_in

# Seconds. What a step leaves unused goes to the next.
STEPS = {"machine": 30, "correctness": 80, "timings": 80, "gptq": 80, "decode": 90, "export": 110}


def run_step(name: str, limit: float, work: Path, toy: bool) -> dict:
    """A step prints its rows as it goes, so those before a failure are kept."""
    command = [sys.executable, Path(__file__).with_name("steps.py"), name, work, *["--toy"] * toy]
    environment = os.environ | ({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if toy else {})
    started, error = time.monotonic(), None
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=out, stderr=log, env=environment, start_new_session=True)
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            error = f"stopped after {limit:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        out.seek(0), log.seek(0)
        rows, lines = (
            [json.loads(line) for line in out if line[0] == "{" and line[-2:] == "}\n"],
            log.readlines(),
        )
    if process.returncode and not error:
        error = cause_in("".join(lines)) or f"exit status {process.returncode}"
    if not error and (failed := sum("failure" in row for row in rows)):
        error = f"{failed} of {len(rows)} rows failed"
    return {"seconds": time.monotonic() - started, "error": error, "rows": rows, "log": "".join(lines[-40:])}


def table(rows: list[dict]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [
        [f"{v:.4g}" if isinstance(v := row.get(name, ""), float) else str(v) for name in names]
        for row in rows
    ]
    return (
        "\n".join(f"| {' | '.join(line)} |" for line in [names, ["---"] * len(names), *cells]) if rows else ""
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument(
        "--only", type=lambda text: text.split(","), default=list(STEPS), help=",".join(STEPS)
    )
    parser.add_argument(
        "--work", type=Path, default=Path("build/gpu"), help="gets results.json and results.md"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(STEPS):
        parser.error(f"no step is named {unknown.pop()}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    deadline, results, text = time.monotonic(), {}, "Toy sizes on the CPU.\n\n" * arguments.toy
    with tempfile.TemporaryDirectory(dir=arguments.work) as models:
        for name in (name for name in STEPS if name in arguments.only):
            print(f"Running {name}", file=sys.stderr)
            deadline += STEPS[name] * arguments.patience
            results[name] = step = run_step(name, deadline - time.monotonic(), Path(models), arguments.toy)
            outcome = f"FAILED: {step['error']}" if step["error"] else "ok"
            text += f"## {name}: {outcome} ({step['seconds']:.0f} s)\n\n{table(step['rows'])}\n\n"
            (arguments.work / "results.md").write_text(text)
            (arguments.work / "results.json").write_text(
                json.dumps({"toy": arguments.toy, "steps": results}, indent=1)
            )
    print(text, end="")
    return int(any(step["error"] for step in results.values()))


if __name__ == "__main__":
    sys.exit(main())
