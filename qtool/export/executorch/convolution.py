"""A causal convolution of each channel, in ops that ExecuTorch has. It is only ever traced."""

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (It defines torch.ops.llama.)
import torch
from torch import Tensor, nn


class InputCache(nn.Module):
    """A convolution's input at every position, as a KV cache has every key.

    The last few inputs would do to go on. But ExecuTorch's runners reset a model, or go back in it, merely
    by giving it an earlier position, and a state that had moved on would then give wrong logits.
    """

    def __init__(self, capacity: int, channels: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.channels = channels
        self.inputs = nn.Buffer(torch.empty(1, capacity, 1, channels))

    def convolve(self, x: Tensor, input_pos: Tensor, taps: Tensor) -> Tensor:
        """Store x [tokens, channels], and convolve it. The last row of `taps` is for the token itself."""
        start = input_pos[0].item()
        torch._check(start >= 0)
        torch._check(start + x.shape[0] <= self.capacity)
        torch.ops.llama.update_cache(x.view(1, -1, 1, self.channels), self.inputs, start)

        last = len(taps) - 1
        y = x * taps[last]
        for distance in range(1, len(taps)):
            positions = input_pos - distance
            # Position 0 stands in for those before it, since it is sure to be written, and is then masked.
            earlier = self.inputs.index_select(1, positions.clamp(min=0)).view(-1, self.channels)
            exists = (positions >= 0).float().view(-1, 1)
            y = y + earlier * exists * taps[last - distance]
        return y
