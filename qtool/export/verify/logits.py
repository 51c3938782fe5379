"""Loads an artifact in a fresh process, where it must give the logits of the model that it was made from."""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qtool.errors import CheckError, cause_in
from qtool.export.verify import c_interface
from qtool.export.verify.plain_torch import CPU, LOOSEST_LIMIT, PLAIN_TORCH_LIMIT, Call, PlainRun, distances
from qtool.formats.artifact import Format

log = logging.getLogger(__name__)

# These two are limits on `distances`.
SAME_KERNELS_LIMIT = 1e-4
FLOAT_LIMIT = 2e-3  # This allows for float32 products that add up in another order.

_COMPILER_REMEDY = (
    "Make a folder with 'qtool quantize', and run that with 'qtool generate', "
    "or for a .so or .pt2, try another compiler (CXX)."
)
_SENSITIVITY_REMEDY = (
    "It does match the same kernels in Python, so the model is too sensitive to their rounding, or they are "
    "at fault. Use more bits or a calibrated method."
)


@dataclass(frozen=True)
class Expected:
    """What an artifact is compared with. Both sets of logits have a row for each of `calls`."""

    calls: list[Call]
    same_kernels: Tensor
    """The logits of the artifact's own kernels, run from Python. For a .pte, plain torch simulates them."""
    plain_torch: PlainRun
    inexact: bool = False
    """Whether the artifact's bits cannot be had without compiling it, as on a GPU or on XNNPACK.

    The last two of `calls` are then also judged apart from the rest: see `_distance_from_plain_torch`.
    """
    limit: float | None = None
    """A limit on the distance from `same_kernels`, where one is known that is tighter than the usual one."""
    column: tuple[Call, Tensor] | None = None
    """A last call that asks for several rows of logits, and what the same kernels give for it."""
    past_ring: tuple[list[Call], Tensor] | None = None
    """Calls that wrap a ring and go back, and what the same kernels give for them."""
    mtp: tuple[list[Call], Tensor] | None = None
    """Calls of an MTP head, and what the same kernels give for them."""

    @property
    def same_kernels_limit(self) -> float:
        if self.limit:
            return self.limit
        if not self.inexact:
            return SAME_KERNELS_LIMIT
        # A GPU's artifact pads its prompts, so it may add in another order, and so round to other 16 bits.
        # XNNPACK's rounding in a .pte is only simulated.
        return min(max(PLAIN_TORCH_LIMIT / 2, 2 * self.plain_torch.worst), LOOSEST_LIMIT)


def check(
    path: Path, format: Format, expected: Expected, work: Path, device: torch.device = CPU
) -> dict[str, float]:
    """Return the distances that were measured, or raise a CheckError if one is over its limit."""
    calls = expected.calls
    same_kernels = expected.same_kernels
    for more_calls, more_logits in filter(None, [expected.past_ring, expected.mtp]):
        calls = [*calls, *more_calls]
        same_kernels = torch.cat([same_kernels, more_logits])
    if expected.column:
        several_rows_call, several_rows_logits = expected.column
        calls = [*calls, several_rows_call]
        same_kernels = torch.cat([same_kernels, several_rows_logits])
    logits = _run_in_fresh_process(path, format, calls, work=work, device=device)
    if logits.shape != same_kernels.shape:
        raise _failed(f"its logits have the shape {list(logits.shape)}")

    # Each test is written with `not`, so that NaN fails it.
    by_call = distances(logits, same_kernels)
    from_same_kernels = float(by_call.max())
    tests = [(from_same_kernels, expected.same_kernels_limit)]
    if expected.inexact and expected.plain_torch.is_routed:
        # Other bits may tip a router's near tie, which moves that one call much further than the rest.
        tests = [(from_same_kernels, LOOSEST_LIMIT), (float(by_call.median()), expected.same_kernels_limit)]
    for distance, limit in tests:
        if not distance <= limit:
            raise _failed(f"its logits are {distance:.2g} from the model's, and the limit is {limit:.2g}")

    from_plain_torch = _distance_from_plain_torch(logits[: len(expected.calls)], expected)
    limit = expected.plain_torch.limit
    if not from_plain_torch <= limit:
        cause = f"its logits are {from_plain_torch:.2g} from plain torch's, and the limit is {limit:.2g}"
        raise _failed(cause, _SENSITIVITY_REMEDY)

    first_name = "distance_worst_call" if format == "pte" else "distance_same_kernels"
    measured = {first_name: from_same_kernels, "distance_plain_torch": from_plain_torch}
    if format == "so":
        measured |= _check_c_interface(path, expected, logits, work=work, device=device)
    return measured


def _check_c_interface(
    path: Path, expected: Expected, through_torch: Tensor, *, work: Path, device: torch.device
) -> dict[str, float]:
    """Both interfaces run the same code, so the C one must give the logits that torch's loader got."""
    calls = expected.calls
    wanted = through_torch[: len(calls)]
    if expected.column:
        column_call, column_logits = expected.column
        calls = [*calls, column_call]
        wanted = torch.cat([wanted, through_torch[-len(column_logits) :]])
    try:
        logits = c_interface.run(path, calls, work=work, device=device)
    except c_interface.DidNotRunError as error:
        if device.type == "cpu":
            raise _failed(f"its C interface did not run in a fresh process ({error})") from None
        log.warning("The artifact's C interface did not run on this GPU (%s). Load it with torch.", error)
        return {}
    if logits.numel() != wanted.numel():
        raise _failed(f"its C interface gave {logits.numel()} logits in the place of {wanted.numel()}")
    distance = float(distances(logits.view_as(wanted), wanted).max())
    limit = expected.same_kernels_limit
    if not distance <= limit:
        raise _failed(
            f"its C interface's logits are {distance:.2g} from its own, and the limit is {limit:.2g}"
        )
    return {"distance_c_interface": distance}


def _run_in_fresh_process(
    path: Path, format: Format, calls: list[Call], *, work: Path, device: torch.device
) -> Tensor:
    calls_file = work / "calls.pt"
    logits_file = work / "logits.pt"
    # The process knows no type of qtool's, so each call is saved as a plain tuple.
    torch.save([tuple(call) for call in calls], calls_file)
    script = Path(__file__).with_name("fresh_process.py")
    arguments = [script, format, path.absolute(), calls_file, logits_file, device]
    # With -P, the modules beside the script cannot hide installed ones of the same names.
    command = [sys.executable, "-P", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if process.returncode:
        cause = cause_in(process.stderr) or f"exit status {process.returncode}"
        raise _failed(f"it did not run in a fresh process ({cause})")
    return torch.load(logits_file, weights_only=True)


def _distance_from_plain_torch(logits: Tensor, expected: Expected) -> float:
    by_call = distances(logits, expected.plain_torch.logits)
    median = float(by_call.median())
    if not expected.inexact:
        return median
    # Where the cache has room, the last two calls are a long prompt and its next token. The median would miss
    # a fault of those alone. With a shorter cache they are two ordinary calls.
    return max(median, float(by_call[-2:].min()))


def _failed(cause: str, remedy: str = _COMPILER_REMEDY) -> CheckError:
    return CheckError(f"The artifact failed verification, and was not kept: {cause}. {remedy}")
