"""All that rank 0 can ask of the other ranks. Running this module starts one such rank."""

import sys
from pathlib import Path

from qtool.quantize import blocks
from qtool.runtime import parallel
from qtool.team import RankTask, serve_parent

TASKS: dict[str, RankTask] = {
    blocks.TASK_NAME: blocks.assist,
    parallel.TASK_NAME: parallel.follow,
}

if __name__ == "__main__":
    serve_parent(TASKS, folder=Path(sys.argv[1]), rank=int(sys.argv[2]), size=int(sys.argv[3]))
