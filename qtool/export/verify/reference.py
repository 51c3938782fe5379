"""A model's logits on a few calls, and how far its own rounding moves them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.models.decoder import Decoder, SingleSequence
from qtool.models.packed_linear import PackedLinear
from qtool.models.pretrained import Pretrained
from qtool.runtime.sampling import not_finite

# Bounds on `distances`.
PLAIN_TORCH = 0.25  # the kernels round their activations, and plain torch does not
LOOSEST = 0.8  # for a model whose own rounding makes its logits unsteady

_TEXT = (
    "A lighthouse keeper wrote down the weather each morning, and in 40 years the notebooks filled a wall. "
    "When the lamp was automated, she carried them down the 112 steps and gave them to the village school."
)

CPU = torch.device("cpu")

Call = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Plain:
    logits: Tensor
    limit: float
    worst: float = 0.0  # how far one call strays under a slight disturbance


def probe_calls(model: Pretrained, capacity: int, on_gpu: bool = False) -> list[Call]:
    """A prompt, single tokens, a chunk in the middle, and then a second prompt over the used cache."""
    ids = [i for i in model.tokenizer.encode(_TEXT) if i < model.config.vocab_size] or [0]
    ids = (ids * 48)[: min(48, capacity)]
    cuts = sorted(
        {0, len(ids), *(len(ids) // 2 + step for step in range(3) if len(ids) // 2 + step < len(ids))}
    )
    calls = [(ids[start:end], start) for start, end in pairwise(cuts)]
    calls.append(((ids[:1] + ids[:0:-1])[:7], 0))
    if on_gpu and (length := min(capacity - 1, 300)) > len(ids):  # long prompts have kernels of their own
        calls += [((ids * 7)[:length], 0), (ids[:1], length)]
    return [(torch.tensor([tokens]), torch.arange(start, start + len(tokens))) for tokens, start in calls]


@torch.no_grad()
def run(decoder: Decoder, calls: list[Call]) -> Tensor:
    device = decoder.backend.device
    sequence = SingleSequence(decoder)
    logits = torch.cat(
        [sequence(tokens.to(device), positions.to(device)) for tokens, positions in calls]
    ).cpu()
    if not logits.isfinite().all():
        raise not_finite()
    return logits


@contextmanager
def unrounded(model: nn.Module) -> Iterator[None]:
    """Meanwhile, its products on plain torch leave their inputs as they are."""
    schemes = {
        m.packed: scheme
        for m in model.modules()
        if isinstance(m, PackedLinear) and (scheme := m.packed.scheme)
    }
    for packed, scheme in schemes.items():
        packed.scheme = scheme.model_copy(update={"activations": None})
    yield
    for packed, scheme in schemes.items():
        packed.scheme = scheme


def run_plain(
    model: Pretrained,
    calls: list[Call],
    device: torch.device = CPU,
    capacity: int | None = None,
    rounding: Callable[[Decoder], object] | None = None,
) -> Plain:
    """Plain torch's logits, and how far from them a right artifact may lie.

    `rounding` makes a decoder round its activations as the artifact does, whatever its schemes say.
    """
    checkpoint = model.checkpoint
    backend = Backend(device, checkpoint.dtype, fused=False)
    decoder = Decoder(model, backend, capacity or max(int(positions[-1]) + 1 for _, positions in calls))
    matrices = [module for module in decoder.modules() if isinstance(module, PackedLinear)]
    rounds = any(rounding or scheme.activations for each in matrices if (scheme := each.packed.scheme))
    with unrounded(decoder):
        logits = run(decoder, calls)
    coarse = any(scheme.bits < 4 for scheme in model.schemes.values())
    if not rounds and not coarse and not checkpoint.kv_cache:
        return Plain(logits, PLAIN_TORCH)
    if rounding:
        rounding(decoder)
    if rounds:
        logits = run(decoder, calls)

    # A tiny difference flips a rounding, and each layer enlarges that. Very coarse weights make a model
    # as unsteady. So the limit follows how far plain torch strays from itself when its products are disturbed
    # by about as much as the kernels round.
    generator = torch.Generator().manual_seed(0)

    def disturb(module: object, inputs: object, y: Tensor) -> Tensor:
        return (y * (1 + torch.randn(y.shape, generator=generator).to(device) / 256)).to(y.dtype)

    for matrix in matrices:
        matrix.register_forward_hook(disturb)
    spread = distances(run(decoder, calls), logits)
    return Plain(logits, min(max(PLAIN_TORCH, 2 * float(spread.median())), LOOSEST), float(spread.max()))


def divergence(expected: Tensor, logits: Tensor) -> float:
    """The mean KL between rows of logits."""
    p, q = expected.float().log_softmax(-1), logits.float().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def distances(logits: Tensor, expected: Tensor) -> Tensor:
    """|a - b| / |b| for each row, less its mean. Unrelated logits give about 1.4."""
    logits, expected = (each - each.mean(-1, keepdim=True) for each in (logits, expected))
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
