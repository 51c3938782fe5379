"""Runs Python on the pretend GPU, and then sums up what it asked of it.

python -m tests.helpers.pretend_gpu oldest|newest ARGUMENTS
"""

import sys
from collections import Counter

from tests.helpers.pretend_gpu.machine import Machine


def main(torch, *arguments):
    machine = Machine(torch)
    run = machine.run(machine.python, *arguments, capture=False)
    print(f"Launches: {dict(Counter(run.launches))}", file=sys.stderr)
    for graph, count in Counter(map(tuple, run.replays)).items():
        print(f"{count} replays of {len(graph)} nodes: {dict(Counter(graph))}", file=sys.stderr)
    print(f"Refused: {dict(Counter(run.refusals)) or 'nothing'}", file=sys.stderr)
    return run.code or bool(run.refusals)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
