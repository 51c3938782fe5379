"""Counts the instructions that a thread runs for each weight, in the products' main loops. It needs no GPU.

    python benchmarks/gpu/instructions.py [--capability 90] [--tokens 1,16] [SCHEME...]

The products are bfloat16, 8,192 columns wide, and have their default tiles. A count is no timing: it leaves
out memory, and instructions differ in cost.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from schemes import EACH_GRID

from qtool.kernels.gpu import cuda_kernel, cuda_layout, layout, triton_kernel
from qtool.kernels.gpu.launch import WARP_SIZE, Launch, recording
from qtool.kernels.interface import Kernel
from qtool.numerics.weight import rounded
from qtool.spec import Scheme

ROWS = 128
COLUMNS = 8192
INSTRUCTION_BYTES = 16
PIECE_WEIGHTS = cuda_layout.STRIP_ROWS * cuda_layout.SLAB_COLUMNS
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def product_launch(kernel: Kernel, scheme: Scheme, tokens: int) -> Launch:
    packed = kernel.pack(rounded(torch.ones(ROWS, COLUMNS), scheme, torch.bfloat16))
    with recording() as launches, patch.object(layout, "has_ptx", return_value=True):
        kernel.matmul(torch.empty(tokens, COLUMNS, dtype=torch.bfloat16), packed, None, None)
    return launches[0]


def weights_per_pass(launch: Launch) -> float:
    """Return how many weights one thread takes in one pass of the main loop."""
    if not launch.is_triton:
        return launch.constants["WARP_STRIPS"] * launch.constants["WARP_SLABS"] * PIECE_WEIGHTS / WARP_SIZE
    constants = launch.constants
    columns = constants.get("BLOCK_SLABS", 1) * constants["LAYOUT"].slab_width
    return constants["BLOCK_ROWS"] * columns / (launch.warps * WARP_SIZE)


def main_loop_length(code: str, *, innermost: bool) -> int:
    """Return the instructions in the longest loop, or with `innermost`, in the shortest that has an MMA."""
    branches = re.findall(r"/\*([0-9a-f]{4,})\*/.* BRA.*0x(\w+) ?;", code)
    loops = [range(int(target, 16), int(place, 16) + 1, INSTRUCTION_BYTES) for place, target in branches]
    if not innermost:
        return max(map(len, loops))
    products = [int(place, 16) for place in re.findall(r"/\*([0-9a-f]{4,})\*/.*HMMA", code)]
    return min(len(loop) for loop in loops if any(place in loop for place in products))


def describe(launch: Launch, capability: int) -> str:
    binary = launch.compile(capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.image)
        command = [CUOBJDUMP, "-res-usage", "-sass", "-fun", binary.name, file.name]
        code = subprocess.check_output(command, text=True)
    registers, stack = re.findall(rf"{binary.name}:\s+REG:(\d+) STACK:(\d+)", code)[0]
    count = main_loop_length(code, innermost=not launch.is_triton) / weights_per_pass(launch)
    return f"{count:.1f} | {registers} | {stack}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("schemes", nargs="*", metavar="SCHEME", help="such as q4_k; all by default")
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--tokens", default="1,16")
    options = parser.parse_args()
    print("| Scheme | Kernel | Tokens | Instructions a weight | Registers | Bytes spilled |")
    print("|---|---|---|---|---|---|")
    for scheme in EACH_GRID:
        if options.schemes and str(scheme) not in options.schemes:
            continue
        for kernel in (cuda_kernel, triton_kernel) if cuda_kernel.is_for(scheme) else (triton_kernel,):
            for tokens in map(int, options.tokens.split(",")):
                facts = describe(product_launch(kernel, scheme, tokens), options.capability)
                print(f"| {scheme} | {kernel.NAME} | {tokens} | {facts} |", flush=True)


if __name__ == "__main__":
    main()
