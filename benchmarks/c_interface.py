"""Times one .so through its C interface and through torch's loader, in alternating rounds.

python benchmarks/c_interface.py model.so [THREADS]
"""

import ctypes
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch

PROMPT_TOKENS = 128
NEW_TOKENS = 32
ROUNDS = 21
PAUSE_SECONDS = 0.05  # The threads of the other interface fall asleep in this time.

Step = Callable[[list[int], int], object]


def through_torch(path: str, threads: int) -> Step:
    torch.set_num_threads(threads)
    model = torch._C._aoti.AOTIModelContainerRunnerCpu(path, 1)
    return lambda ids, start: model.run([torch.tensor([ids]), torch.arange(start, start + len(ids))])


def through_c(path: str, threads: int) -> Step:
    library = ctypes.CDLL(path)
    library.qtool_last_error.restype = ctypes.c_char_p

    def check(status: int) -> None:
        if status:
            sys.exit(library.qtool_last_error().decode())

    options = (ctypes.c_int32 * 16)(threads)
    model = ctypes.c_void_p()
    check(library.qtool_create(options, ctypes.byref(model)))
    logits = (ctypes.c_float * library.qtool_vocab_size())()

    def step(ids: list[int], start: int) -> None:
        check(library.qtool_truncate(model, start))
        tokens = (ctypes.c_int32 * len(ids))(*ids)
        check(library.qtool_step(model, tokens, len(ids), 1, logits, ctypes.c_size_t(len(logits))))

    return step


def tokens_per_second(step: Step) -> dict[str, float]:
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    step(list(range(PROMPT_TOKENS)), 0)
    prefilled = time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS):
        step([position], position)
    ended = time.perf_counter()
    return {"prefill": PROMPT_TOKENS / (prefilled - started), "decode": NEW_TOKENS / (ended - prefilled)}


def main() -> None:
    path = os.path.realpath(sys.argv[1])
    threads = int(sys.argv[2]) if len(sys.argv) > 2 else torch.get_num_threads()
    steps = {"C": through_c(path, threads), "torch": through_torch(path, threads)}
    rounds = []
    for index in range(1 + ROUNDS):
        order = list(steps) if index % 2 else reversed(steps)
        rounds.append({name: tokens_per_second(steps[name]) for name in order})
    del rounds[0]  # The kernels tune themselves in the first round.
    for test in ("prefill", "decode"):
        low, middle, high = statistics.quantiles(each["C"][test] / each["torch"][test] for each in rounds)
        speed = statistics.median(each["C"][test] for each in rounds)
        print(
            f"{test}: {speed:.0f} tokens/s in C, {middle:.2f} times torch's (quartiles {low:.2f}, {high:.2f})"
        )


if __name__ == "__main__":
    main()
