"""Which models can run without their mixers' Python forward. This module does not import torch.

The fused CPU decoder, CUDA graphs, artifacts, GGUF and tensor parallelism know only attention and gated MLPs.
"""

from qtool.errors import InputError
from qtool.models.branch import Branch, Norm
from qtool.models.config import DecoderConfig
from qtool.models.mixers import Attention, GatedMlp
from qtool.models.structure import all_branches


def _norms_of(branch: Branch) -> list[Norm]:
    norms = [branch.norm, branch.post_norm]
    if isinstance(branch.mixer, Attention):
        norms += [branch.mixer.q_norm, branch.mixer.k_norm]
    return [norm for norm in norms if norm]


def first_nonstandard(config: DecoderConfig) -> str | None:
    """Name the first thing in a model that only the Python forward can run, if there is one."""
    for branch in all_branches(config):
        # A subclass is another mixer, since it may compute anything.
        if type(branch.mixer) not in (Attention, GatedMlp):
            return f"the {type(branch.mixer).__name__} mixer"
        if branch.residual_scale != 1:
            return "a branch with a residual scale"
        for norm in _norms_of(branch):
            if norm.eps != config.eps:
                return f"a norm with its own eps ({norm.name})"
    return None


def require_standard(config: DecoderConfig, purpose: str) -> None:
    """Refuse a model that `purpose`, the subject of the message, cannot run."""
    if unknown := first_nonstandard(config):
        raise InputError(
            f"{purpose} does not support {unknown}, which this model has. "
            "Use 'qtool quantize', and run its folder on one device."
        )
