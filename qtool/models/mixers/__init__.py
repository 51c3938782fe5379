"""Mixers: what a residual branch computes between its norms, such as attention or a gated MLP.

Planning works from the mixers' shapes, so importing this package does not import torch.
"""

from qtool.models.mixers.attention import Attention
from qtool.models.mixers.gated_mlp import GatedMlp
from qtool.models.mixers.interface import Mixer

__all__ = ["Attention", "GatedMlp", "Mixer"]
