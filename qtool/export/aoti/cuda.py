"""Builds an artifact for an NVIDIA GPU. Its graph is one op, which replays the plan linked in beside it."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qtool.errors import UnavailableError, option
from qtool.export.aoti import compilation
from qtool.export.aoti.launch_plan import LaunchPlan
from qtool.formats import artifact
from qtool.kernels.cpu import build
from qtool.kernels.gpu import driver, nvrtc, toolkit, triton_kernel
from qtool.kernels.gpu.launch import is_nvidia

_PLAYER_SOURCES = (
    *(nvrtc.SOURCES / name for name in ("player.cpp", "loaded_plan.h", "snapshots.h", "driver_api.h")),
    build.SOURCES / "sequence_history.h",
)
_REPLAY_PARAMETERS = (
    "AtenTensorHandle tokens, AtenTensorHandle input_pos, AtenTensorHandle weights, int64_t vocab_size, "
    "AtenTensorHandle* result"
)
_library = torch.library.Library("qtool", "FRAGMENT")


def check_toolchain(device: torch.device) -> None:
    if not is_nvidia(device):
        raise UnavailableError(
            f"A GPU artifact is built only for NVIDIA's. Pass {option('device', 'cpu')}, "
            "or use 'qtool quantize'."
        )
    if cause := triton_kernel.missing(device):
        raise UnavailableError(cause)
    if toolkit.find_home() is None:
        raise UnavailableError(
            "torch needs the CUDA toolkit to compile for a GPU. Install it, or set CUDA_HOME."
        )


@functools.cache
def replay_op() -> Any:
    """Declare the op, with only its result's shape. It is traced here, and player.cpp implements it."""
    _library.define("replay(Tensor tokens, Tensor input_pos, Tensor weights, int vocab_size) -> Tensor")

    def fake(tokens: Tensor, input_pos: Tensor, weights: Tensor, vocab_size: int) -> Tensor:
        return weights.new_empty(tokens.shape[0], vocab_size, dtype=torch.float32)

    torch.library.register_fake("qtool::replay", fake, lib=_library)
    return torch.ops.qtool.replay.default


class Player(nn.Module):
    """The module that Inductor compiles. It stores `weights` in the artifact, and loads them on the GPU."""

    def __init__(self, weights: Tensor, vocab_size: int) -> None:
        super().__init__()
        self.weights = weights
        self.vocab_size = vocab_size
        self.replay = replay_op()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        return self.replay(tokens, input_pos, self.weights, self.vocab_size)


def _compile_player(plan: LaunchPlan, *, symbol: str, on_gpu: bool, work: Path) -> None:
    """Write player.o. Its sources are copied first, so that it does not name qtool's folder."""
    (work / "plan.bin").write_bytes(plan.data)
    for source in _PLAYER_SOURCES:
        shutil.copyfile(source, work / source.name)
    flags = [*build.FLAGS, "-O1", build.TORCH_HEADERS, f"-DREPLAY={symbol}"]
    if on_gpu:
        flags.append("-DUSE_CUDA")
    build.run_compiler(*flags, "-c", "player.cpp", "-o", "player.o", folder=work)


def _write_driver_stub(work: Path) -> None:
    """Write an empty libcuda.so. Inductor links with -lcuda, and a driver may come without that name."""
    soname = f"-Wl,-soname,{driver.LIBRARY}"
    build.run_compiler("-shared", "-x", "c++", os.devnull, soname, "-o", "libcuda.so", folder=work)


def compile_plan(
    plan: LaunchPlan,
    *,
    vocab_size: int,
    device: torch.device,
    format: artifact.Format,
    payload: bytes,
    work: Path,
) -> Path:
    """Build the artifact in the empty folder `work`. The plan's weights move to the device."""
    plan.upload(device)
    on_gpu = device.type == "cuda"  # The tests build it for the CPU, where a stand-in plays the driver.
    symbol = f"aoti_torch_{device.type}_replay"
    _compile_player(plan, symbol=symbol, on_gpu=on_gpu, work=work)
    _write_driver_stub(work)

    # Inductor has no option for linker flags, but it splits the names of libraries into words.
    weights_deallocator = "cudaFree" if on_gpu else "free"
    libraries = [
        f":player.o -Wl,--wrap={weights_deallocator}",  # The player frees its state when the weights go.
        # Inductor's own code calls the driver, and the linker would drop a stub that defines nothing.
        "dl -Wl,--push-state,--no-as-needed -lcuda -Wl,--pop-state",
    ]
    return compilation.compile_module(
        Player(plan.weights, vocab_size),
        device=device,
        shims={replay_op(): [f"AOTITorchError {symbol}({_REPLAY_PARAMETERS})"]},
        libraries=libraries,
        format=format,
        payload=payload,
        work=work,
    )
