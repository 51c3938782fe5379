"""Where the time goes in prefill and decode: each kernel call by its shape, sampling, and all the rest.

    python benchmarks/profile/run.py QUANTIZED_FOLDER [--position 2000] [--threads N]

It runs the same object files as an artifact, linked again with timers. Needs GNU ld, or one with --wrap.
"""

import argparse
import ctypes
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from qtool.kernels.cpu import build, native
from qtool.runtime.loading import open_model
from qtool.runtime.sampling import Sampler, Sampling


def link_with_timers(folder: Path) -> ctypes.CDLL:
    """Make qtool load a copy of its library that has the timers in it."""
    timers = [*build.FLAGS, f"-I{build.SOURCES}", str(Path(__file__).with_name("timers.cpp"))]
    objects = [str(build.built() / name) for name in build.LIBRARY_OBJECTS]
    build.link([*timers, *objects, "-Wl,--wrap=_ZN5qtool14chosen_kernelsEv"], folder)
    build.built = lambda: folder
    library = ctypes.CDLL(str(folder / build.LIBRARY))
    library.take_totals.restype = ctypes.c_char_p
    return library


def report(title: str, library: ctypes.CDLL, work: Callable[[], object], tokens: int) -> None:
    work()
    library.take_totals()
    started = time.perf_counter()
    work()
    whole = time.perf_counter() - started
    outside_kernels = whole
    print(f"\n{title}: {tokens / whole:.1f} tokens/s")
    print(f"{'':24}{'share':>7}{'us a call':>11}{'GB/s':>8}{'GMAC/s':>8}")
    for line in library.take_totals().decode().splitlines():
        name, *numbers = line.split(",")
        calls, seconds, size, products = map(float, numbers)
        rates = f"{size / seconds / 1e9:8.1f}{products / seconds / 1e9:8.1f}"
        print(f"{name:24}{seconds / whole:7.1%}{seconds / calls * 1e6:11.1f}{rates}")
        outside_kernels -= seconds
    print(f"{'outside the kernels':24}{outside_kernels / whole:7.1%}")


def report_sampling(logits: torch.Tensor) -> None:
    print("\nSampling, us a token:")
    for settings in (Sampling(), Sampling(0.8), Sampling(0.8, top_k=50), Sampling(0.8, top_p=0.9)):
        sample = Sampler(settings, len(logits))
        started = time.perf_counter()
        for _ in range(50):
            sample(logits)
        print(f"{(time.perf_counter() - started) / 50 * 1e6:8.0f}  {settings}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--position", type=int, default=0, help="at which decoding starts")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    prompt = arguments.prompt_tokens
    start = arguments.position
    end = start + arguments.new_tokens
    with tempfile.TemporaryDirectory() as folder:
        library = link_with_timers(Path(folder))
        print(f"{native.path()}, {arguments.threads} threads")
    runner = open_model(arguments.model, "cpu").load(max(prompt, end))
    ids = [position * 7919 % runner.vocab_size for position in range(max(prompt, end))]
    report(f"Prefill of {prompt}", library, lambda: runner.advance_to_cpu(ids[:prompt], 0), prompt)
    if start > prompt:
        runner.advance_to_cpu(ids[prompt:start], prompt)

    def decode() -> None:
        for position in range(start, end):
            runner.advance_to_cpu(ids[position : position + 1], position)

    report(f"Decode from {start}", library, decode, end - start)
    report_sampling(runner.advance_to_cpu(ids[:1], 0))


if __name__ == "__main__":
    main()
