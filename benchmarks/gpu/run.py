"""Checks and times qtool on a GPU, at the shape of Llama-3-8B, beside cuBLAS, PyTorch and transformers.

    python benchmarks/gpu/run.py --out FOLDER [--toy | --tiny] [--only STEP,...] [--wheels FOLDER]

It runs the qtool of this checkout, which need not be installed. Dependencies that this Python lacks, other
than torch, are installed in a temporary folder: from --wheels, or else from pip's index. Nothing else needs a
network. It ends within 10 minutes, and each failure gets a row. At tiny sizes the timings mean nothing, but
the launches are still counted at the true shape.
"""

import argparse
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import packages
from results import Results
from schedule import STEPS, Schedule

PROJECT = Path(__file__).resolve().parents[2]


def run_steps(names: list[str], results: Results, work: Path, schedule: Schedule) -> None:
    try:
        import stages
        import torch
        from setting import Setting

        if results.toy:
            import interpreter

            interpreter.mend_loop_bounds()
    except Exception as error:
        results.log.write_text(traceback.format_exc())
        for name in names:
            results.add(name, {"failure": f"not run, since qtool cannot be imported: {error!r}"})
        return
    device = torch.device("cpu" if results.toy else "cuda:0")
    stages.run(names, Setting(work, device, results.tiny), results, schedule)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--out", type=Path, default=Path("build/gpu"), help="gets results.json, .md and log.txt"
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes, on the CPU")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, on the GPU")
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
    schedule = Schedule(names, arguments.patience)
    with tempfile.TemporaryDirectory(prefix="qtool-gpu-", dir=arguments.work) as folder:
        work = Path(folder).absolute()
        lacking = packages.supply(PROJECT, work / "packages", arguments.wheels)
        results = Results(
            arguments.out, toy=arguments.toy, tiny=arguments.toy or arguments.tiny, lacking=lacking
        )
        run_steps(names, results, work, schedule)
    print(results.markdown(), end="")
    return int(any(step["error"] for step in results.steps.values()))


if __name__ == "__main__":
    sys.exit(main())
