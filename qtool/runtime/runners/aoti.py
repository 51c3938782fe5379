"""Running an AOTInductor `.so` or `.pt2`."""

import logging
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.errors import UnavailableError
from qtool.formats.artifact import Artifact, Format, damaged
from qtool.kernels.gpu import driver
from qtool.models.placement import present_devices
from qtool.runtime.runners.base import ArtifactRunner
from qtool.runtime.runners.shared_library import private_name
from qtool.system.programs import check_executable

log = logging.getLogger(__name__)

LONG_SEQUENCE = 1 << 32  # Added to the positions, it asks for LongRoPE's long factors (csrc/long_rope.h).


def this_platform() -> dict[str, str]:
    return {"system": sys.platform, "machine": platform.machine(), "torch": str(torch.__version__)}


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def check_platform(artifact: Artifact) -> None:
    """Refuse, before its code is loaded, an artifact that could crash the process."""
    built = artifact.facts.platform
    if built is None:
        raise damaged(artifact.path)
    here = this_platform()
    if (built.system, built.machine) != (here["system"], here["machine"]):
        raise UnavailableError(
            f"{artifact.path} was built for {built.system} on {built.machine}, and this is "
            f"{here['system']} on {here['machine']}. Export it again on a machine like this one."
        )
    if release(built.torch) > release(here["torch"]):
        raise UnavailableError(
            f"{artifact.path} was built with torch {built.torch}, and this is {here['torch']}. "
            "Upgrade torch, or export it again here."
        )
    if release(built.torch) < release(here["torch"]):
        log.warning("%s was built and verified with an older torch, %s.", artifact.path, built.torch)


def choose_gpu(artifact: Artifact, name: str | None) -> torch.device:
    """The named GPU, or the first that runs the artifact's code."""
    built = int((artifact.facts.cuda_arch or "").removeprefix("sm_"))
    nvidia = [each for each in present_devices() if each.type == "cuda" and not torch.version.hip]
    found = {each: driver.capability(each) for each in nvidia if name in (None, "cuda", str(each))}
    for device, capability in found.items():
        if capability == built or 80 <= built < capability < 90:  # later ones have instructions of their own
            return device
    here = ", ".join(f"{device} is sm_{capability}" for device, capability in found.items())
    here = here or f"torch {torch.__version__} sees no {name or 'such GPU'}"
    raise UnavailableError(
        f"{artifact.path} was built for an NVIDIA GPU of sm_{built}, and {here}. "
        "Export it again on this machine."
    )


def check_disk(path: Path, format: Format) -> None:
    """Refuse an artifact whose code would have to run from a disk that allows none."""
    if format == "so":
        check_executable(path, "Keep the file on another disk.")
    elif format == "pt2":
        remedy = "torch unpacks a .pt2 there, so set TMPDIR to a folder on another disk."
        check_executable(Path(tempfile.gettempdir()), remedy)


def _load(artifact: Artifact, device: torch.device) -> Any:
    """torch's loader for the artifact.

    These are the bindings of AOTInductor's C++ loaders. A .so has no other, and `aoti_load_package`, which
    wraps that of a .pt2, imports torch's compiler and runs the C++ one.
    """
    aoti: Any = torch._C._aoti
    if artifact.format == "pt2":  # It is unpacked under a new name each time.
        index = -1 if device.index is None else device.index
        return aoti.AOTIModelPackageLoader(str(artifact.path.absolute()), "model", False, 1, index)
    with private_name(artifact.path) as name:
        if artifact.device == "cuda":
            return aoti.AOTIModelContainerRunnerCuda(name, 1, str(device))
        return aoti.AOTIModelContainerRunnerCpu(name, 1)


class CompiledRunner(ArtifactRunner):
    def __init__(self, artifact: Artifact, length: int, device: str | None = None) -> None:
        self.vocab_size = artifact.facts.vocab_size
        self.max_seq_length = length
        try:
            check_platform(artifact)
            if artifact.device == "cuda":
                self.device = choose_gpu(artifact, device)
            if artifact.facts.long_rope_after:
                self.long_rope_after = artifact.facts.long_rope_after
        except ValueError:  # A version or an architecture in the manifest is not a number.
            raise damaged(artifact.path) from None
        self.kernels = [f"{artifact.device}, in the .{artifact.format}"]
        check_disk(artifact.path, artifact.format)
        try:
            self._model = _load(artifact, self.device)
        except (OSError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise UnavailableError(
                f"torch cannot load {artifact.path.absolute()} ({cause}). Export it again here."
            ) from error

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        if self.cache.slots[0].long_rope:
            input_pos = input_pos + LONG_SEQUENCE
        if self.device.index is None:
            return self._model.run([tokens, input_pos])[0]
        with torch.accelerator.device_index(self.device.index):
            return self._model.run([tokens, input_pos])[0]
