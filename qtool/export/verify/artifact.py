"""An artifact is loaded in a fresh process, and must give the logits of the model that it was made from."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qtool.errors import CheckError, cause_in
from qtool.export.verify.reference import CPU, LOOSEST, PLAIN_TORCH, Call, Plain, distances
from qtool.formats.artifact import Format

# Bounds on `distances`.
SAME_KERNELS = 1e-4
FLOATS = 2e-3  # float32 products that add in another order

_COMPILER_REMEDY = (
    "Run the quantized folder with 'qtool generate', or for a .so or .pt2, try another compiler (CXX)."
)


@dataclass(frozen=True)
class Expected:
    calls: list[Call]
    same_kernels: Tensor
    plain_torch: Plain
    on_gpu: bool = False  # or on XNNPACK: anywhere that the same bits cannot be had uncompiled
    limit: float | None = None  # for `same_kernels`, where it is known to be tighter

    @property
    def same_limit(self) -> float:
        """A GPU's artifact pads prompts, so it may add in another order and round to 16 bits otherwise."""
        loose = min(max(PLAIN_TORCH / 2, 2 * self.plain_torch.worst), LOOSEST)
        return self.limit or (loose if self.on_gpu else SAME_KERNELS)


def check(
    path: Path, format: Format, expected: Expected, work: Path, device: torch.device = CPU
) -> dict[str, float]:
    """The distances that were measured."""
    torch.save(expected.calls, calls := work / "calls.pt")
    probe, results = Path(__file__).with_name("fresh_process.py"), work / "logits.pt"
    command = [sys.executable, "-P", probe, format, path.absolute(), calls, results, str(device)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode:
        cause = cause_in(done.stderr) or f"exit status {done.returncode}"
        raise _failed(f"it did not run in a fresh process ({cause})")
    logits = torch.load(results, weights_only=True)
    if logits.shape != expected.same_kernels.shape:
        raise _failed(f"its logits have the shape {list(logits.shape)}")
    same = float(distances(logits, expected.same_kernels).max())
    apart = distances(logits, expected.plain_torch.logits)
    plain = float(apart.median())
    if expected.on_gpu:  # the median would not see a fault of long prompts alone
        plain = max(plain, float(apart[-2:].min()))
    limit = expected.plain_torch.limit
    if not same <= expected.same_limit:
        raise _failed(
            f"its logits are {same:.2g} from the model's, and the limit is {expected.same_limit:.2g}"
        )
    if not plain <= limit:
        raise _failed(
            f"its logits are {plain:.2g} from plain torch's, and the limit is {limit:.2g}",
            "It does match qtool's uncompiled kernels, so the model is too sensitive to their rounding. "
            "Use more bits or a calibrated method.",
        )
    return {
        "distance_worst_call" if format == "pte" else "distance_same_kernels": same,
        "distance_plain_torch": plain,
    }


def _failed(cause: str, remedy: str = _COMPILER_REMEDY) -> CheckError:
    return CheckError(f"The artifact failed verification, and was not kept: {cause}. {remedy}")
