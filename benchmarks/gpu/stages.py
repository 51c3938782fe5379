"""Runs the steps: first those that time nothing, side by side, and then each of the others alone."""

import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial

import workers
from results import Results
from schedule import SIDE_BY_SIDE, STEPS, Schedule
from setting import Setting, Step, find
from workers import Case

_MOST_WORKERS = 15
_GIB_A_WORKER = 4
_NEEDS_NO_GPU = ("launches",)


def _make(name: str, setting: Setting) -> Step:
    """A step whose module cannot be imported, or whose cases cannot be listed, fails alone."""
    try:
        module = importlib.import_module(STEPS[name])
        return getattr(module, name.replace("-", "_"))(setting)
    except Exception as error:
        details = traceback.format_exc()
        cause = repr(error)

    def fail() -> dict:
        print(details, file=sys.stderr, flush=True)
        return {"failure": f"its cases cannot be listed: {cause}"}

    return Step([Case({}, fail)])


def _run_alone(name: str, step: Step, results: Results, schedule: Schedule) -> None:
    print(f"Running {name}", file=sys.stderr)
    started = time.monotonic()
    seconds = schedule.take(name)
    # A run of a few steps has time to spare, and its first case may have to compile.
    limits = {"seconds": seconds, "case_seconds": max(step.case_seconds * schedule.patience, seconds / 3)}
    for _, row in workers.run_cases(step.cases, workers=1, log=results.log, **limits):
        if "failure" not in row:
            try:
                row |= step.compare(row, results.rows | {name: [*results.rows.get(name, []), row]})
            except (LookupError, ArithmeticError, TypeError) as error:
                row["failure"] = f"it cannot be compared: {error!r}"
        results.add(name, row, time.monotonic() - started)


def _worker_count(results: Results) -> int:
    count = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    free_gib = (find(results.rows, "machine", name="device") or {}).get("free GiB")
    return max(1, min(count, int(free_gib // _GIB_A_WORKER))) if free_gib else count


def _rehearse(rehearsal: Callable[[], object]) -> dict:
    rehearsal()
    return {}


def _run_side_by_side(steps: dict[str, Step], results: Results, schedule: Schedule) -> None:
    """Compiling takes most of this time. A rehearsal gets no row, since its case would fail too."""
    step_of = {case: name for name, step in steps.items() if name in SIDE_BY_SIDE for case in step.cases}
    rehearsals = [
        Case({"rehearsal for": name}, partial(_rehearse, rehearsal))
        for name, step in reversed(steps.items())  # Those of the last step take longest.
        for rehearsal in step.rehearsals
        if not results.toy
    ]
    checks = [case for case, name in step_of.items() if name == "correctness"]
    cases = [*(case for case in step_of if case not in checks), *rehearsals, *checks]
    print(f"Running {', '.join(dict.fromkeys(step_of.values())) or 'rehearsals'}", file=sys.stderr)
    started = time.monotonic()
    seconds = schedule.take("side by side")
    for case, row in workers.run_cases(
        cases, workers=_worker_count(results), seconds=seconds, log=results.log
    ):
        if case in step_of:
            results.add(step_of[case], row, time.monotonic() - started)


def run(names: Sequence[str], setting: Setting, results: Results, schedule: Schedule) -> None:
    steps = {name: _make(name, setting) for name in names}
    if "machine" in steps:
        _run_alone("machine", steps.pop("machine"), results, schedule)
        if results.steps["machine"]["error"]:
            for name in [name for name in steps if name not in _NEEDS_NO_GPU]:
                del steps[name]
                results.add(name, {"failure": "not run, since the machine cannot be used"})
    _run_side_by_side(steps, results, schedule)
    for name, step in steps.items():
        if name not in SIDE_BY_SIDE:
            _run_alone(name, step, results, schedule)
