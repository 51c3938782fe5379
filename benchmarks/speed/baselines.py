"""transformers in bf16, as it is and with PyTorch's own int4 kernel in every linear layer."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP = 32
CHECK_TEXT = "Water boils at a lower temperature on a mountain, because the air there is thinner."
MAX_KL = 1.5  # nats. Rounding a small model costs tenths of one, and a wrong layout costs many.


class Int4Linear(nn.Module):
    """The kernel computes (code - 8) * scale + zero for each group."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        groups = linear.weight.float().unflatten(1, (-1, GROUP))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scale = ((high - low) / 15).clamp(min=1e-8)
        codes = ((groups - low) / scale).round().clamp(0, 15).flatten(1).int()
        self.packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        self.scales_and_zeros = (
            torch.cat([scale, low + 8 * scale], -1).transpose(0, 1).contiguous().bfloat16()
        )
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).contiguous()
        y = torch.ops.aten._weight_int4pack_mm_for_cpu(rows, self.packed, GROUP, self.scales_and_zeros)
        y = y.unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


@torch.no_grad()
def to_int4(model: nn.Module, ids: Tensor) -> float:
    """Swap the linear layers, the head too. Returns the KL divergence that this causes on `ids`."""
    before = model(ids).logits.float().log_softmax(-1)
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        model.set_submodule(name, Int4Linear(model.get_submodule(name)))
    after = model(ids).logits.float().log_softmax(-1)
    return float((before.exp() * (before - after)).sum(-1).mean())


def load(folder: Path, int4: bool) -> Callable[[list[int], int], Tensor]:
    """A `feed` that either starts at position 0 or goes on from where it was."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if int4:
        ids = AutoTokenizer.from_pretrained(folder)(CHECK_TEXT, return_tensors="pt").input_ids
        kl = to_int4(model, ids)
        if not kl < MAX_KL:
            raise SystemExit(f"With PyTorch's int4 kernel the logits are wrong: KL {kl:.2f} from bf16.")
    cache = None

    @torch.inference_mode()
    def feed(ids: list[int], start: int) -> Tensor:
        nonlocal cache
        past = cache if start else None
        result = model(torch.tensor([ids]), past_key_values=past, use_cache=True, logits_to_keep=1)
        cache = result.past_key_values
        return result.logits[0, -1]

    return feed
