"""What each way to run or to compile a model supports, beyond the blocks of a Llama or a Gemma 3.

A `BranchList` runs any mixer by its Python forward. The targets here repeat, record or cut up that forward,
so each knows only some mixers. This module does not import torch.
"""

from collections.abc import Iterator
from enum import Enum, StrEnum, auto

from qtool.errors import InputError
from qtool.models.branch import Branch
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


class Target(Enum):
    FUSED_CPU_DECODER = auto()
    CUDA_GRAPH = auto()
    ARTIFACT = auto()
    """A .so or a .pt2."""
    GGUF = auto()
    """A GGUF also needs llama.cpp to have the model's family, which export/gguf/ checks."""
    PTE = auto()
    TENSOR_PARALLELISM = auto()


class Trait(StrEnum):
    """Something in a model that not every target supports, in the words of a message."""

    EXPERTS = "routed experts"
    DELTA_NET = "Gated DeltaNet"
    SHORT_CONVOLUTION = "a short convolution"
    BLOCK_INPUTS = "per-layer embeddings"
    GATED_ATTENTION = "gated attention"
    SINKS = "attention sinks"
    WIDE_NORMS = "norms across all the heads"


_MIXERS: dict[type[Mixer], Trait | None] = {
    Attention: None,
    GatedMlp: None,
    Experts: Trait.EXPERTS,
    GatedDeltaNet: Trait.DELTA_NET,
    ShortConvolution: Trait.SHORT_CONVOLUTION,
    BlockInputGate: Trait.BLOCK_INPUTS,
}
_SUPPORTED: dict[Target, set[Trait]] = {
    Target.FUSED_CPU_DECODER: set(Trait),
    Target.CUDA_GRAPH: set(Trait),
    Target.ARTIFACT: set(Trait),
    Target.GGUF: set(Trait),
    Target.PTE: {Trait.SHORT_CONVOLUTION, Trait.BLOCK_INPUTS, Trait.WIDE_NORMS},
    Target.TENSOR_PARALLELISM: {Trait.EXPERTS, Trait.SINKS},
}


def _traits_of(mixer: Mixer) -> Iterator[Trait]:
    if trait := _MIXERS[type(mixer)]:
        yield trait
    if isinstance(mixer, Attention):
        if mixer.gated:
            yield Trait.GATED_ATTENTION
        if mixer.sinks:
            yield Trait.SINKS
        if mixer.wide_norms:
            yield Trait.WIDE_NORMS


def has_unknown_mixer(branch: Branch) -> bool:
    """A subclass counts as another mixer, since it may compute anything."""
    return type(branch.mixer) not in _MIXERS


def first_unsupported(config: DecoderConfig, target: Target) -> str | None:
    """Name the first thing in a model that a target cannot run, if there is one."""
    for branch in all_branches(config):
        if has_unknown_mixer(branch):
            return f"the {type(branch.mixer).__name__} mixer"
        for trait in _traits_of(branch.mixer):
            if trait not in _SUPPORTED[target]:
                return trait
    return None


def require_support(config: DecoderConfig, target: Target, subject: str) -> None:
    """Refuse a model that a target cannot run. `subject` names the target in the message."""
    unsupported = first_unsupported(config, target)
    if unsupported is None:
        return
    remedy = "Write a .so or a GGUF instead."
    if first_unsupported(config, Target.ARTIFACT):
        remedy = "Use 'qtool quantize', and run its folder on one device."
    raise InputError(f"{subject} does not support {unsupported}, which this model has. {remedy}")
