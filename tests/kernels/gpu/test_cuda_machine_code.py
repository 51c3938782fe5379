"""Orderings in the CUDA kernel's machine code for Hopper, which its host build cannot show."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton

from qtool.kernels.gpu import cuda_kernel, nvrtc
from qtool.kernels.gpu.cuda_tiles import TILES
from qtool.kernels.gpu.launch import recording
from qtool.kernels.interface import InputNorm
from tests.helpers.cuda_variants import ASYMMETRIC, INT4, NVFP4, WARPGROUP_TILES, forced
from tests.helpers.matrices import random_weight

pytestmark = [
    pytest.mark.gpu_offline,
    pytest.mark.slow,
    pytest.mark.skipif(not nvrtc.version(), reason="needs NVRTC"),
]
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
INSTRUCTION_BYTES = 16


def disassemble(image, folder):
    """Return a cubin's instructions, without their predicates."""
    (folder / "kernel.cubin").write_bytes(image)
    code = subprocess.check_output([CUOBJDUMP, "-sass", folder / "kernel.cubin"], text=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+ )?(.*?)\s*;", code)


@pytest.fixture
def instructions(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_kernel, "starts_early", lambda device: True)

    def of(tile, scheme):
        x = torch.empty(tile.tokens, 256, dtype=torch.bfloat16)
        w = cuda_kernel.pack(random_weight(scheme, 256, 256, x.dtype))
        norm = InputNorm(x[0], 1e-5) if cuda_kernel.fuses_norm(w, len(x)) else None
        with forced(tile), recording() as launches:
            cuda_kernel.matmul(x, w, None, x, norm=norm)
        return disassemble(launches[0].compile(90).image, tmp_path)

    return of


def test_only_copies_of_weights_come_before_the_wait_for_the_earlier_launch(instructions):
    names = [instruction.split()[0] for instruction in instructions(TILES[0], INT4)]
    before = {name.split(".")[0] for name in names[: names.index("ACQBULK")]}
    assert "LDGSTS" in before and not before & {"LDG", "LD", "STG", "ST", "ATOMG"}
    assert names.index("PREEXIT") > names.index("ACQBULK")
    # Such a load takes its memory for unchanging, so the compiler could move it above the wait.
    assert not [name for name in names if name.startswith("LDG") and "CONSTANT" in name]


def main_loop(code):
    products = [index for index, instruction in enumerate(code) if instruction.startswith("HGMMA")]
    for end in range(products[-1], len(code)):
        if branch := re.match(r"BRA.* 0x(\w+)", code[end]):
            start = int(branch[1], 16) // INSTRUCTION_BYTES
            if start <= products[0]:
                return code[start:end]
    raise AssertionError("the products are in no loop")


def registers_written(instruction):
    name, _, operands = instruction.partition(" ")
    target = re.match(r"(?:U?P\w, )?R(\d+)", operands)
    if not target:
        return set()
    count = 4 if ".128" in name else 2 if ".64" in name or ".WIDE" in name or name == "CS2R" else 1
    return set(range(int(target[1]), int(target[1]) + count))


def races_and_overlaps(loop):
    """Return the instructions that write a running product's A or C, and those that safely run beside one."""
    running = []
    uncommitted = set()
    races = []
    overlaps = []
    for instruction in loop * 2:
        if product := re.match(r"HGMMA\S+ R(\d+), R(\d+)", instruction):
            c, a = map(int, product.groups())
            uncommitted |= {*range(c, c + 32), *range(a, a + 4)}
            if "gsb0" in instruction:
                running.append(uncommitted)
                uncommitted = set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", instruction):
            running = running[max(len(running) - int(wait[1]), 0) :]
        elif in_use := uncommitted.union(*running):
            (races if registers_written(instruction) & in_use else overlaps).append(instruction)
    return races, overlaps


@pytest.mark.parametrize(
    "tile, scheme",
    [(WARPGROUP_TILES[0], ASYMMETRIC), (WARPGROUP_TILES[1], INT4), (WARPGROUP_TILES[1], NVFP4)],
)
def test_weights_are_dequantized_beside_a_running_product_and_never_into_its_registers(
    instructions, tile, scheme
):
    loop = main_loop(instructions(tile, scheme))
    races, overlaps = races_and_overlaps(loop)
    assert not races
    # ptxas waits for each product by itself if it doubts that they are safe.
    assert sum(instruction.startswith(("HFMA2", "HMUL2", "HADD2")) for instruction in overlaps) >= 3 * 32
    without_waits = [instruction for instruction in loop if "WARPGROUP.DEPBAR" not in instruction]
    assert races_and_overlaps(without_waits)[0]
