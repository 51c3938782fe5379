"""Mixers: what a residual branch computes between its norms, such as attention or a gated MLP.

Planning works from the mixers' shapes, so importing this package does not import torch.
"""

from qtool.models.mixers.attention import Attention
from qtool.models.mixers.block_input_gate import BlockInputGate
from qtool.models.mixers.delta_net import GatedDeltaNet
from qtool.models.mixers.experts import Clamp, Experts, Router, SharedExpert
from qtool.models.mixers.gated_mlp import GatedMlp
from qtool.models.mixers.interface import Mixer
from qtool.models.mixers.short_convolution import ShortConvolution

__all__ = [
    "Attention",
    "BlockInputGate",
    "Clamp",
    "Experts",
    "GatedDeltaNet",
    "GatedMlp",
    "Mixer",
    "Router",
    "SharedExpert",
    "ShortConvolution",
]
