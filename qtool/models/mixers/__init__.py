"""Mixers: what a residual branch computes between its norms, such as attention or a gated MLP.

Planning works from the mixers' shapes, so importing this package does not import torch.
"""

from collections.abc import Iterable
from typing import assert_never

from qtool.errors import InputError
from qtool.models.branch import Branch
from qtool.models.mixers.attention import Attention
from qtool.models.mixers.gated_mlp import GatedMlp
from qtool.models.mixers.interface import Mixer

__all__ = ["Attention", "GatedMlp", "Mixer", "first_nonstandard", "require_standard"]


def first_nonstandard(branches: Iterable[Branch]) -> str | None:
    """Name the first thing in these branches that only the Python forward can run, if there is one.

    The fused CPU op, CUDA graphs, artifacts, GGUF and tensor parallelism each know attention and gated MLPs.
    """
    for branch in branches:
        match branch.mixer:
            case Attention() | GatedMlp():
                if branch.residual_scale != 1:
                    return "a branch with a residual scale"
            case Mixer():
                return f"the {type(branch.mixer).__name__} mixer"
            case unreachable:
                assert_never(unreachable)
    return None


def require_standard(branches: Iterable[Branch], purpose: str) -> None:
    """Refuse branches that `purpose`, the subject of the message, cannot run."""
    if unknown := first_nonstandard(branches):
        raise InputError(
            f"{purpose} does not support {unknown}, which this model has. "
            "Use 'qtool quantize', and run its folder on one device."
        )
