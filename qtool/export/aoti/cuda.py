"""An artifact for an NVIDIA GPU: one op, which replays the plan that is linked in beside it."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qtool.errors import UnavailableError
from qtool.export.aoti import compilation
from qtool.export.aoti.launch_plan import Plan
from qtool.formats import artifact
from qtool.kernels.cpu import build
from qtool.kernels.gpu import driver, nvrtc, toolkit, triton_kernel

_library = torch.library.Library("qtool", "FRAGMENT")
_DECLARATION = (
    "AOTITorchError aoti_torch_{}_replay(AtenTensorHandle tokens, AtenTensorHandle input_pos, "
    "AtenTensorHandle weights, int64_t vocab_size, AtenTensorHandle* result)"
)


def check_toolchain(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip:
        raise UnavailableError(
            "A GPU artifact is built only for NVIDIA's. Pass --device cpu, or use 'qtool quantize'."
        )
    if cause := triton_kernel.missing(device):
        raise UnavailableError(cause)
    if toolkit.find_home() is None:
        raise UnavailableError(
            "torch needs the CUDA toolkit to compile for a GPU. Install it, or set CUDA_HOME."
        )


@functools.cache
def replay() -> Any:
    _library.define("replay(Tensor tokens, Tensor input_pos, Tensor weights, int vocab_size) -> Tensor")

    def fake(tokens: Tensor, input_pos: Tensor, weights: Tensor, vocab_size: int) -> Tensor:
        return weights.new_empty(1, vocab_size, dtype=torch.float32)

    torch.library.register_fake("qtool::replay", fake, lib=_library)
    return torch.ops.qtool.replay.default


class Player(nn.Module):
    def __init__(self, weights: Tensor, vocab_size: int) -> None:
        super().__init__()
        self.weights, self.vocab_size, self.replay = weights, vocab_size, replay()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        return self.replay(tokens, input_pos, self.weights, self.vocab_size)


def compile_plan(
    plan: Plan, vocab_size: int, device: torch.device, format: artifact.Format, payload: bytes, work: Path
) -> Path:
    """Build the artifact in the empty folder `work`. The plan's weights move to the device."""
    plan.upload(device)
    (work / "plan.bin").write_bytes(plan.data)
    shutil.copyfile(nvrtc.SOURCES / "player.cpp", work / "player.cpp")
    flags = [*build.FLAGS, "-O1", build.TORCH_HEADERS, f"-DREPLAY=aoti_torch_{device.type}_replay"]
    flags += ["-DUSE_CUDA"] * (device.type == "cuda")
    build.run_compiler(*flags, "-c", "player.cpp", "-o", "player.o", folder=work)
    # Inductor links with -lcuda, and a driver may come without that name, so an empty library stands in.
    build.run_compiler(
        "-shared", "-x", "c++", os.devnull, f"-Wl,-soname,{driver.LIBRARY}", "-o", "libcuda.so", folder=work
    )
    # Inductor has no option for linker flags, but it splits the names of libraries into words.
    free = "cudaFree" if device.type == "cuda" else "free"
    libraries = [
        f":player.o -Wl,--wrap={free}",  # player.cpp says why.
        # Inductor's own code calls the driver, and the linker would drop a stand-in that defines nothing.
        "dl -Wl,--push-state,--no-as-needed -lcuda -Wl,--pop-state",
    ]
    player = Player(plan.weights, vocab_size)
    shims = {replay(): [_DECLARATION.format(device.type)]}
    return compilation.compile_module(player, device, shims, libraries, format, payload, work)
