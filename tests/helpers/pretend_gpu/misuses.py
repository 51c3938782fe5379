"""A script that breaks each of the pretend GPU's rules once, so that a test can see that it notices."""

import os
import threading
from contextlib import suppress

import torch
import triton
import triton.language as tl
from cuda.bindings import driver as bindings

from qtool.errors import UnavailableError
from qtool.kernels.gpu import driver

DEVICE = torch.device("cuda:0")


@triton.jit
def store_one(target):
    tl.store(target, 1.0)


def main():
    target = torch.empty(1 << 22, device=DEVICE)
    compiled = store_one[(1,)](target)
    binary = driver.Binary(compiled.asm["cubin"], "store_one", threads=128)

    def launch(tensor=target, binary=binary, **options):
        driver.launch(binary, grid=(1, 1, 1), arguments=[tensor, None, None], device=DEVICE, **options)

    def replay_after_freeing():
        passing = [torch.empty(1 << 24, device=DEVICE)]
        graph = driver.Graph(lambda: launch(passing[0]), DEVICE)
        passing.clear()
        torch.cuda.empty_cache()
        graph.replay()

    def in_another_thread():
        thread = threading.Thread(target=bindings.cuMemAlloc, args=[1])
        thread.start()
        thread.join()

    def in_a_fork():
        if not os.fork():
            bindings.cuInit(0)
            os._exit(0)
        os.wait()

    for misuse in (
        lambda: launch(torch.empty(1 << 22)),
        lambda: launch(binary=binary._replace(threads=64)),
        lambda: launch(binary=binary._replace(shared_bytes=300 << 10)),
        lambda: launch(dependent=True),
        lambda: driver.Graph(torch.cuda.synchronize, DEVICE),
        replay_after_freeing,
        in_another_thread,
        in_a_fork,
        bindings.cuCtxResetPersistingL2Cache,
    ):
        with suppress(UnavailableError, RuntimeError):
            misuse()


if __name__ == "__main__":
    main()
