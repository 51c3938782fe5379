"""Which models can run without their mixers' Python forward. This module does not import torch.

The fused CPU decoder, CUDA graphs, artifacts, GGUF and tensor parallelism know only attention and gated MLPs.
"""

from collections.abc import Iterator
from enum import Enum, auto

from qtool.errors import InputError
from qtool.models.branch import Branch, Norm
from qtool.models.config import DecoderConfig
from qtool.models.mixers import (
    Attention,
    BlockInputGate,
    Experts,
    GatedDeltaNet,
    GatedMlp,
    Mixer,
    ShortConvolution,
)
from qtool.models.structure import all_branches


def _norms_of(branch: Branch) -> list[Norm]:
    norms = [branch.norm, branch.post_norm]
    if isinstance(branch.mixer, Attention):
        norms += [branch.mixer.q_norm, branch.mixer.k_norm]
    return [norm for norm in norms if norm]


class Target(Enum):
    """What runs a model without calling its mixers' forward for each step."""

    FUSED_CPU_DECODER = auto()
    CUDA_GRAPH = auto()
    ARTIFACT = auto()
    """A .so or a .pt2."""
    GGUF = auto()
    PTE = auto()
    TENSOR_PARALLELISM = auto()


_MIXERS: dict[type[Mixer], str] = {
    Attention: "",
    GatedMlp: "",
    Experts: "routed experts",
    GatedDeltaNet: "Gated DeltaNet",
    ShortConvolution: "a short convolution",
    BlockInputGate: "per-layer embeddings",
}
_LACKS: dict[Target, set[str]] = {
    Target.PTE: {"routed experts", "Gated DeltaNet", "gated attention", "attention sinks"},
}


def _traits_of(branch: Branch) -> Iterator[str]:
    """Name each way in which a branch differs from those of a Llama or a Gemma 3."""
    mixer = branch.mixer
    traits = {
        "a branch without a norm": branch.norm is None,
        "a branch with a residual scale": branch.residual_scale != 1,
        "a scale on the residual stream": bool(branch.stream_scale),
    }
    if isinstance(mixer, Attention):
        traits |= {
            "gated attention": mixer.gated,
            "attention sinks": mixer.sinks,
            "norms across all the heads": mixer.wide_norms,
            "a norm of the values": mixer.value_norm,
            "values that are the keys": mixer.values_from_keys,
            "keys and values that blocks share": bool(mixer.borrows_from),
            "queries that grow with their position": mixer.query_growth is not None,
        }
    if name := _MIXERS.get(type(mixer), f"the {type(mixer).__name__} mixer"):
        yield name
    yield from (name for name, is_present in traits.items() if is_present)


def first_unsupported(config: DecoderConfig, target: Target) -> str | None:
    """Name the first thing in a model that a target cannot run, if there is one."""
    if target is Target.TENSOR_PARALLELISM:
        return first_nonstandard(config)
    for branch in all_branches(config):
        # A subclass is another mixer, since it may compute anything.
        if type(branch.mixer) not in _MIXERS:
            return f"the {type(branch.mixer).__name__} mixer"
        for trait in _traits_of(branch):
            if trait in _LACKS.get(target, ()):
                return trait
    return None


def require_support(config: DecoderConfig, target: Target, subject: str) -> None:
    """Refuse a model that a target cannot run. `subject` names the target in the message."""
    if unknown := first_unsupported(config, target):
        raise InputError(
            f"{subject} does not support {unknown}, which this model has. "
            "Use 'qtool quantize', and run its folder on one device."
        )


def first_nonstandard(config: DecoderConfig) -> str | None:
    """Name the first thing in a model that only the Python forward can run, if there is one."""
    for branch in all_branches(config):
        if beyond := next(_traits_of(branch), None):
            return beyond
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
