"""All that rank 0 can ask of the other ranks. Running this module starts one such rank."""

import sys

from qtool.distributed.launch import serve_parent
from qtool.distributed.process_group import RankTask
from qtool.quantize import loop
from qtool.runtime.runners import tensor_parallel

TASKS: dict[str, RankTask] = {
    loop.TASK_NAME: loop.assist,
    tensor_parallel.TASK_NAME: tensor_parallel.follow,
}

if __name__ == "__main__":
    serve_parent(TASKS, sys.argv[1:])
