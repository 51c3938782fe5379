"""Runs a `.so` or `.pt2` that AOTInductor compiled."""

import logging
import platform
import sys
import tempfile
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.errors import UnavailableError
from qtool.formats.artifact import Artifact, Format, damaged
from qtool.kernels.gpu import driver
from qtool.models.placement import present_devices
from qtool.models.step import ALL_ROWS, Step
from qtool.runtime.runners.base import BATCH_DEPENDENT, ArtifactRunner, DraftObstacle
from qtool.runtime.runners.shared_library import private_name
from qtool.system import memory
from qtool.system.programs import check_executable

log = logging.getLogger(__name__)

# This is a flag, not a length. Adding it to the positions asks an artifact for LongRoPE's long factors.
# It is kLongSequenceOffset in csrc/artifact_call.h.
LONG_SEQUENCE = 1 << 32


class MtpCall(IntEnum):
    """An artifact with an MTP head also takes these flags. csrc/artifact_call.h has them as `Purpose`."""

    KEEP_STREAMS = 1 << 33
    """Run the model, and keep each token's last residual stream."""
    FOLLOW = 2 << 33
    """Run the head on the kept streams. Its token at a position is the one that follows the model's."""
    EXTEND = 3 << 33
    """Run the head's next position on its own last output."""


def this_platform() -> dict[str, str]:
    return {"system": sys.platform, "machine": platform.machine(), "torch": str(torch.__version__)}


def release(version: str) -> tuple[int, ...]:
    """Return a version's major and minor numbers."""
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


def _runs_code_of(capability: int, built_for: int) -> bool:
    """Code for sm_8x runs on any later sm_8x. From sm_90 on, each GPU has instructions of its own."""
    return capability == built_for or 80 <= built_for < capability < 90


def choose_gpu(artifact: Artifact, name: str | None) -> torch.device:
    """Return the GPU of this name, or else the first one that runs the artifact's code."""
    built_for = int((artifact.facts.cuda_arch or "").removeprefix("sm_"))
    nvidia_gpus = [device for device in present_devices() if device.type == "cuda" and not torch.version.hip]
    capabilities = {
        device: driver.capability(device) for device in nvidia_gpus if name in (None, "cuda", str(device))
    }
    for device, capability in capabilities.items():
        if _runs_code_of(capability, built_for):
            return device
    if capabilities:
        here = ", ".join(f"{device} is sm_{capability}" for device, capability in capabilities.items())
    else:
        here = f"torch {torch.__version__} sees no {name or 'such GPU'}"
    raise UnavailableError(
        f"{artifact.path} was built for an NVIDIA GPU of sm_{built_for}, and {here}. "
        "Export it again on this machine."
    )


def check_disk(path: Path, format: Format) -> None:
    """Refuse an artifact whose code would have to run from a disk that is mounted noexec."""
    if format == "so":
        check_executable(path, "Keep the file on another disk.")
    elif format == "pt2":
        remedy = "torch unpacks a .pt2 there, so set TMPDIR to a folder on another disk."
        check_executable(Path(tempfile.gettempdir()), remedy)


def _load(artifact: Artifact, device: torch.device) -> Any:
    """Load the artifact with the bindings of AOTInductor's C++ loaders.

    A `.so` has no public loader. That of a `.pt2`, `aoti_load_package`, imports torch's compiler and runs the
    C++ compiler, which would make both a condition of running the artifact.
    """
    aoti: Any = torch._C._aoti
    concurrent_runs = 1
    if artifact.format == "pt2":
        # The package is unpacked under a new name each time, so it needs no private one.
        single_threaded = False
        device_index = -1 if device.index is None else device.index
        path = str(artifact.path.absolute())
        return aoti.AOTIModelPackageLoader(path, "model", single_threaded, concurrent_runs, device_index)
    with private_name(artifact.path) as name:
        if artifact.device == "cuda":
            return aoti.AOTIModelContainerRunnerCuda(name, concurrent_runs, str(device))
        return aoti.AOTIModelContainerRunnerCpu(name, concurrent_runs)


def _draft_obstacle(artifact: Artifact) -> DraftObstacle | None:
    facts = artifact.facts
    if facts.checks_drafts:
        return None
    # A GPU's file that records this takes a draft back cheaply, though its logits depend on the step.
    if artifact.device == "cuda" and facts.checks_drafts is not None:
        return BATCH_DEPENDENT
    if facts.recurrent:
        return DraftObstacle("this file needs a step of its own to take a draft back", is_absolute=True)
    if artifact.device == "cpu" and facts.checks_drafts is None:
        return DraftObstacle("this file does not record that its logits are the same in a longer step")
    return BATCH_DEPENDENT


class CompiledRunner(ArtifactRunner):
    """Runs a .so or .pt2. A .pte is compiled too, but `PteRunner` runs that."""

    def __init__(self, artifact: Artifact, length: int, device: str | None = None) -> None:
        self.vocab_size = artifact.facts.vocab_size
        self.max_seq_length = length
        self.long_rope_after = artifact.facts.long_rope_after or None
        self.kernels = [f"{artifact.device}, in the .{artifact.format}"]
        self._has_logits_per_row = artifact.facts.logits_per_row
        self._is_recurrent = artifact.facts.recurrent
        self._keeps_streams = False
        if self._has_logits_per_row:
            self.draft_obstacle = _draft_obstacle(artifact)
        try:
            check_platform(artifact)
            if artifact.device == "cuda":
                self.device = choose_gpu(artifact, device)
        except ValueError:  # A version or an architecture in the manifest is not a number.
            raise damaged(artifact.path) from None
        check_disk(artifact.path, artifact.format)
        memory.release()  # Reading a large tokenizer leaves much freed memory behind.
        try:
            self._model = _load(artifact, self.device)
        except (OSError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise UnavailableError(
                f"torch cannot load {artifact.path.absolute()} ({cause}). Export it again here."
            ) from error

    @property
    def is_recurrent(self) -> bool:
        return self._is_recurrent

    def run(self, step: Step) -> Tensor:
        """Every token's logits come from one call, if the artifact gives logits for each row of tokens."""
        is_one_token = len(step.spans[0].ids) == 1
        if is_one_token or step.logit_rows is not ALL_ROWS or not self._has_logits_per_row:
            return super().run(step)
        self.cache.begin(step)
        logits = self.forward(step.tokens.view(-1, 1), step.positions)
        self.cache.commit(step)
        return logits

    def keep_streams(self) -> None:
        """Empty the cache, and from now on have the artifact keep what its MTP head reads."""
        self.cache.clear()
        self._keeps_streams = True

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        if self.cache.slots[0].long_rope:
            input_pos = input_pos + LONG_SEQUENCE
        if self._keeps_streams:
            input_pos = input_pos + MtpCall.KEEP_STREAMS.value
        return self.call(tokens, input_pos)

    def call(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Call the artifact with positions that have their flags already."""
        if self.device.index is None:
            return self._model.run([tokens, input_pos])[0]
        with torch.accelerator.device_index(self.device.index):
            return self._model.run([tokens, input_pos])[0]
