"""Each grid's time on the CPU kernels, as a ratio to that of int4 in groups of 32. Lower is faster.

    python benchmarks/speed/grids.py [--threads N] [--rounds N] [--only NAME ...]

It times linears alone, on random weights. The grids take turns, so each one's weights come from memory, and
a ratio is the median of those within a round. Set QTOOL_CPU_PATH to time another path.
"""

import argparse
import statistics
import time

import torch

from qtool.kernels import Packed
from qtool.kernels.cpu import cpu_kernel, native
from qtool.numerics.weight import rounded
from qtool.spec import Scheme
from qtool.spec.grids import AFFINE, GRID_INFO

BASELINE = Scheme(bits=4, groupsize=32)
SCHEMES = [
    *(Scheme(bits=bits, groupsize=32) for bits in (2, 3, 5, 6, 8)),
    Scheme(bits=4, groupsize=64, type=AFFINE),
    *(Scheme.on(name) for name, info in GRID_INFO.items() if info.bits),
]
TOKENS = {"decode": 1, "4 tokens": 4, "prefill": 192}
ROWS = 4096
COLUMNS = 4096
LAYERS = 4
DISTINCT_ROWS = 128  # Only these are quantized, and the rest repeat them.


def layers_of(scheme: Scheme) -> list[Packed]:
    weight = rounded(torch.randn(DISTINCT_ROWS, COLUMNS), scheme, torch.bfloat16)
    whole = weight[torch.arange(ROWS) % DISTINCT_ROWS]
    return [cpu_kernel.pack(whole) for _ in range(LAYERS)]


def bits_per_weight(packed: Packed) -> float:
    tensors = [field for field in vars(packed).values() if isinstance(field, torch.Tensor)]
    return 8 * sum(tensor.nbytes for tensor in tensors) / (ROWS * COLUMNS)


def seconds(layers: list[Packed], x: torch.Tensor) -> float:
    start = time.perf_counter()
    for packed in layers:
        cpu_kernel.matmul(x, packed, None, None)
    return time.perf_counter() - start


def timed_rounds(models: dict[Scheme, list[Packed]], tokens: int, rounds: int) -> dict[Scheme, list[float]]:
    x = torch.randn(tokens, COLUMNS)
    times: dict[Scheme, list[float]] = {scheme: [] for scheme in models}
    for _ in range(rounds):
        for scheme, layers in models.items():
            times[scheme].append(seconds(layers, x))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=list(map(str, SCHEMES)), metavar="NAME")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"Path {native.path()}, threads: {arguments.threads}, rounds: {arguments.rounds}\n")

    chosen = [scheme for scheme in SCHEMES if not arguments.only or str(scheme) in arguments.only]
    models = {scheme: layers_of(scheme) for scheme in (BASELINE, *chosen)}
    results = {test: timed_rounds(models, tokens, arguments.rounds) for test, tokens in TOKENS.items()}

    print(f"| Grid | Bits in memory | {' | '.join(TOKENS)} |")
    print("|---" * (2 + len(TOKENS)) + "|")
    for scheme, layers in models.items():
        ratios = [
            statistics.median(own / base for own, base in zip(times[scheme], times[BASELINE], strict=True))
            for times in results.values()
        ]
        cells = [f"{number:.2f}" for number in (bits_per_weight(layers[0]), *ratios)]
        print(f"| {scheme} | {' | '.join(cells)} |")
    print()
    for test, times in results.items():
        milliseconds = 1e3 * statistics.median(times[BASELINE]) / LAYERS
        print(f"{BASELINE}, {test}: {milliseconds:.2f} ms a linear")


if __name__ == "__main__":
    main()
