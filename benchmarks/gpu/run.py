"""The first run on a GPU: a tiny export, then kernels, GPTQ, decode and export at the shape of Llama-3-8B.

    python benchmarks/gpu/run.py --out FOLDER [--toy] [--only STEP,...] [--wheels FOLDER]

It runs the qtool of this checkout, which need not be installed. Dependencies that this Python lacks, other
than torch, are installed in a temporary folder: from --wheels, or else from pip's index. Nothing else needs a
network. The steps end within 10 minutes, and each failure gets a row. --toy runs tiny sizes on the CPU, where
the figures mean nothing.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import packages

PROJECT = Path(__file__).resolve().parents[2]
# Each step's share of the time, in seconds. What a step leaves unused goes to the next.
# The first share is large: it includes importing torch from a cold disk, and no step runs if that one fails.
STEPS = {
    "machine": 120,
    "tiny-export": 60,
    "correctness": 60,
    "timings": 60,
    "grids": 35,
    "gptq": 70,
    "decode": 80,
    "export": 110,
}


def table(rows: list[dict]) -> str:
    def cell(value: object) -> str:
        return (
            f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).replace("|", "\\|").split())
        )

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([cell(row.get(name, "")) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Results:
    """The rows so far. Both files are written after each one, so a run that is killed keeps what it found."""

    def __init__(self, folder: Path, toy: bool, lacking: dict[str, str]) -> None:
        self.folder = folder
        self.toy = toy
        self.lacking = lacking
        self.steps: dict[str, dict] = {}
        self.log = folder / "log.txt"
        self.log.write_text("")
        self.save()

    def add(self, name: str, row: dict, seconds: float = 0.0) -> None:
        step = self.steps.setdefault(name, {"seconds": 0.0, "error": None, "rows": []})
        step["seconds"] = seconds
        step["rows"].append(row)
        if failed := sum("failure" in each for each in step["rows"]):
            step["error"] = f"{failed} of {len(step['rows'])} rows failed"
        if "failure" in row or "lacks" in row:
            print(f"  {name}: {', '.join(map(str, row.values()))}", file=sys.stderr)
        self.save()

    def markdown(self) -> str:
        parts = ["Toy sizes on the CPU."] if self.toy else []
        parts += [f"Lacking {requirement}: {found}." for requirement, found in self.lacking.items()]
        for name, step in self.steps.items():
            outcome = f"FAILED: {step['error']}" if step["error"] else "ok"
            parts += [f"## {name}: {outcome} ({step['seconds']:.0f} s)", table(step["rows"])]
        return "\n\n".join(parts) + "\n"

    def save(self) -> None:
        record = {"toy": self.toy, "lacking": self.lacking, "steps": self.steps}
        (self.folder / "results.json").write_text(json.dumps(record, indent=1))
        (self.folder / "results.md").write_text(self.markdown())


def run_steps(names: list[str], results: Results, work: Path, patience: float) -> None:
    deadline = time.monotonic()
    try:
        import steps
        import workers

        if results.toy:
            import interpreter

            interpreter.mend_loop_bounds()
    except Exception as error:
        results.log.write_text(traceback.format_exc())
        for name in names:
            results.add(name, {"failure": f"not run, since qtool cannot be imported: {error!r}"})
        return
    setting = steps.Setting(work, results.toy)
    for name in names:
        if results.steps.get("machine", {}).get("error"):
            results.add(name, {"failure": "not run, since the machine cannot be used"})
            continue
        print(f"Running {name}", file=sys.stderr)
        started = time.monotonic()
        deadline += STEPS[name] * patience
        step = steps.STEPS[name](setting)
        rows = workers.run_cases(
            step.cases,
            workers=step.workers,
            seconds=deadline - started,
            case_seconds=step.case_seconds * patience,
            log=results.log,
        )
        for row in step.annotate(rows):
            results.add(name, row, time.monotonic() - started)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--out", type=Path, default=Path("build/gpu"), help="gets results.json, .md and log.txt"
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on the CPU")
    parser.add_argument("--only", default=",".join(STEPS), help="some of " + ",".join(STEPS))
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use, where there is no network")
    parser.add_argument("--work", type=Path, help="holds 30 GB of models meanwhile (default: TMPDIR)")
    parser.add_argument(
        "--patience", type=float, help="multiplies the time limits (default: 1, or 5 with --toy)"
    )
    arguments = parser.parse_args()
    arguments.only = arguments.only.split(",")
    if unknown := set(arguments.only) - set(STEPS):
        parser.error(f"no step is named '{unknown.pop()}'")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"there is no .whl file in {arguments.wheels}")
    if arguments.patience is None:
        arguments.patience = 5 if arguments.toy else 1
    for folder in filter(None, [arguments.out, arguments.work]):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {folder}: {error.strerror}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    packages.put_first_on_path(PROJECT)
    if arguments.toy:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Workers and models are then cleaned up.
    names = [name for name in STEPS if name in arguments.only]
    with tempfile.TemporaryDirectory(prefix="qtool-gpu-", dir=arguments.work) as folder:
        work = Path(folder).absolute()
        lacking = packages.supply(PROJECT, work / "packages", arguments.wheels)
        results = Results(arguments.out, arguments.toy, lacking)
        run_steps(names, results, work, arguments.patience)
    print(results.markdown(), end="")
    return int(any(step["error"] for step in results.steps.values()))


if __name__ == "__main__":
    sys.exit(main())
