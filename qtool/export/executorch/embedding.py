"""The embedding of a .pte, in ops that ExecuTorch's portable kernels have."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.packing import pack_bits
from qtool.numerics.weight import QuantizedWeight, Weight

_CODES_PER_WORD = 8  # `pack_bits` fills whole int32 words, each with this many 4-bit codes.


class FloatEmbedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.data = weight

    def rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids.view(-1), self.data).float()


class QuantizedEmbedding(nn.Module):
    """Looks up a row's bytes, then the codes in each byte, so that any scheme's codes stay as they are."""

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.width = weight.shape[1]
        self.scales = weight.scales
        self.zeros = weight.zeros
        every_byte = torch.arange(256)
        if weight.scheme.bits > 4 or self.width % _CODES_PER_WORD:
            self.data = weight.codes
            codes_in_byte = every_byte[:, None]
        else:
            self.data = pack_bits(weight.codes, 4).view(torch.uint8)
            codes_in_byte = torch.stack([every_byte % 16, every_byte // 16], 1)
        shared_zero = symmetric_zero(weight.scheme.bits) if weight.zeros is None else 0
        self.levels = codes_in_byte.float() - shared_zero

    def rows(self, ids: Tensor) -> Tensor:
        def look_up(matrix: Tensor) -> Tensor:
            return F.embedding(ids.view(-1), matrix)

        groups = self.scales.shape[1]
        values = F.embedding(look_up(self.data).long(), self.levels).view(-1, groups, self.width // groups)
        if self.zeros is not None:
            values = values - look_up(self.zeros).float().view(-1, groups, 1)
        return (values * look_up(self.scales).float().view(-1, groups, 1)).view(-1, self.width)


def embedding_for(weight: Weight) -> nn.Module:
    return FloatEmbedding(weight) if isinstance(weight, Tensor) else QuantizedEmbedding(weight)
