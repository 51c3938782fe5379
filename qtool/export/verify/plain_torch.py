"""The logits that an artifact should give on a few calls, and how far a model's own rounding moves them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qtool.kernels import Backend
from qtool.models.decoder import Decoder
from qtool.models.mixers import Attention
from qtool.models.native import NativeModel
from qtool.models.packed_experts import StackedExperts
from qtool.models.packed_linear import PackedLinear
from qtool.models.ring import ring_positions
from qtool.models.step import ALL_ROWS
from qtool.models.structure import all_branches
from qtool.runtime.runners.base import EagerRunner
from qtool.runtime.sampling import not_finite

# These two are limits on `distances`.
PLAIN_TORCH_LIMIT = 0.25  # The kernels round their activations, and plain torch does not.
LOOSEST_LIMIT = 0.8  # A model whose own rounding makes its logits unsteady may be allowed up to this.

_DISTURBANCE = 1 / 256  # The kernels' rounding moves a product by about this fraction.

_TEXT = (
    "A lighthouse keeper wrote down the weather each morning, and in 40 years the notebooks filled a wall. "
    "When the lamp was automated, she carried them down the 112 steps and gave them to the village school."
)
_FIRST_SEQUENCE_TOKENS = 48
_SECOND_PROMPT_TOKENS = 7
_LONG_PROMPT_TOKENS = 300  # This is more than a GPU's artifact runs in one program.
_COLUMN_TOKENS = 5
_GOING_BACK_TOKENS = 9

CPU = torch.device("cpu")


class Call(NamedTuple):
    """The arguments of an artifact's `forward`."""

    tokens: Tensor
    input_pos: Tensor


@dataclass(frozen=True)
class PlainRun:
    """What plain torch gave, with no kernel of qtool's."""

    logits: Tensor
    limit: float
    """How far from these logits a right artifact's may lie, at the median call."""
    worst: float = 0.0
    """How far the worst call strayed under a slight disturbance."""
    is_routed: bool = False
    """Whether the model has experts, among which a tiny difference may change a router's choice."""


def _call(ids: list[int], start: int) -> Call:
    return Call(torch.tensor([ids]), torch.arange(start, start + len(ids)))


def _text_ids(model: NativeModel, count: int) -> list[int]:
    ids = [token for token in model.tokenizer.encode(_TEXT) if token < model.config.vocab_size] or [0]
    return list(islice(cycle(ids), count))


def probe_calls(model: NativeModel, capacity: int, long_prompt: bool = False) -> list[Call]:
    """Return a prompt, two single tokens, a later chunk, a step back into that, and then a second prompt.

    With `long_prompt`, the last two calls are a long prompt and one more token, if the cache has room. That
    is for a backend that has kernels of its own for long prompts.
    """
    ids = _text_ids(model, min(_FIRST_SEQUENCE_TOKENS, capacity))
    middle = len(ids) // 2
    cuts = sorted({min(cut, len(ids)) for cut in (0, middle, middle + 1, middle + 2, len(ids))})
    calls = [_call(ids[start:end], start) for start, end in pairwise(cuts)]

    back = len(ids) * 3 // 4
    calls.append(_call(ids[back:][::-1][:_GOING_BACK_TOKENS], start=back))

    second_prompt = [ids[0], *reversed(ids[1:])]
    calls.append(_call(second_prompt[:_SECOND_PROMPT_TOKENS], start=0))

    long_length = min(_LONG_PROMPT_TOKENS, capacity - 1)
    if long_prompt and long_length > len(ids):
        calls.append(_call(list(islice(cycle(ids), long_length)), start=0))
        calls.append(_call(ids[:1], start=long_length))
    return calls


def ring_calls(model: NativeModel, capacity: int) -> list[Call]:
    """Return calls that wrap the model's smallest ring, and then go back a little way and a long way.

    They are too long for plain torch, so they only compare an artifact with its own kernels. There are none
    if the model has no ring at this capacity.
    """
    mixers = [branch.mixer for branch in all_branches(model.config)]
    windows = [mixer.window for mixer in mixers if isinstance(mixer, Attention)]
    rows = min((ring_positions(window, capacity) for window in windows), default=capacity)
    if rows == capacity:
        return []
    ids = _text_ids(model, min(rows + _FIRST_SEQUENCE_TOKENS, capacity))
    starts = (len(ids) - _GOING_BACK_TOKENS, _GOING_BACK_TOKENS)
    return [_call(ids, start=0), *(_call(ids[1:2], start) for start in starts)]


def column_call(calls: list[Call]) -> Call:
    """Return a call of the first few tokens as a column [S, 1], which asks for the logits after each."""
    ids = calls[0].tokens[0, :_COLUMN_TOKENS]
    return Call(ids.view(-1, 1).clone(), torch.arange(len(ids)))


def _checked(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise not_finite()
    return logits.cpu()


@torch.no_grad()
def run(decoder: Decoder, calls: list[Call]) -> Tensor:
    """Run the calls in order on a new cache, and return the last token's logits for each."""
    runner = EagerRunner(decoder)
    logits = [runner.advance(call.tokens[0].tolist(), int(call.input_pos[0])) for call in calls]
    return _checked(torch.stack(logits))


@torch.no_grad()
def run_every_row(decoder: Decoder, call: Call) -> Tensor:
    """Run a call that starts a sequence, and return the logits after each of its tokens."""
    cache = decoder.new_cache()
    return _checked(decoder(cache.step({0: call.tokens.flatten().tolist()}, ALL_ROWS), cache))


def _products(model: nn.Module) -> list[PackedLinear | StackedExperts]:
    return [module for module in model.modules() if isinstance(module, PackedLinear | StackedExperts)]


@contextmanager
def _inputs_unrounded(linears: list[PackedLinear | StackedExperts]) -> Iterator[None]:
    """Make plain torch's products leave their inputs as they are, whatever their schemes say."""
    schemes = {linear.packed: linear.packed.scheme for linear in linears if linear.packed.scheme}
    for packed, scheme in schemes.items():
        packed.scheme = scheme.model_copy(update={"activations": None})
    yield
    for packed, scheme in schemes.items():
        packed.scheme = scheme


def run_plain(
    model: NativeModel,
    calls: list[Call],
    device: torch.device = CPU,
    capacity: int | None = None,
    rounding: Callable[[Decoder], object] | None = None,
) -> PlainRun:
    """Run the calls on plain torch, and find how far from its logits a right artifact may lie.

    `rounding` makes a decoder round its activations as the artifact does, whatever its schemes say.
    """
    checkpoint = model.checkpoint
    capacity = capacity or max(int(call.input_pos[-1]) + 1 for call in calls)
    decoder = Decoder(model, Backend(device, checkpoint.dtype, own_kernels=False), capacity)
    linears = _products(decoder)
    schemes = [linear.packed.scheme for linear in linears if linear.packed.scheme]
    # This is false if no linear is quantized, even with `rounding`.
    rounds_activations = any(rounding or scheme.activations for scheme in schemes)
    # Where activations are rounded, a later pass replaces these logits. This one still checks that they are
    # finite, since rounding could hide an overflow.
    with _inputs_unrounded(linears):
        logits = run(decoder, calls)
    has_coarse_weights = any(scheme.bits < 4 for scheme in model.schemes.values())
    is_routed = any(branch.mixer.expert_groups for branch in all_branches(model.config))
    if not (rounds_activations or has_coarse_weights or checkpoint.fp8_cache or is_routed):
        return PlainRun(logits, limit=PLAIN_TORCH_LIMIT)
    if rounding:
        rounding(decoder)
    if rounds_activations:
        logits = run(decoder, calls)

    # A tiny difference flips a rounding or a router's choice, and each linear enlarges that. Very coarse
    # weights make a model just as unsteady. So the limit follows how far plain torch strays from itself when
    # it is slightly disturbed.
    disturb(decoder)
    strayed = distances(run(decoder, calls), logits)
    limit = min(max(PLAIN_TORCH_LIMIT, 2 * float(strayed.median())), LOOSEST_LIMIT)
    return PlainRun(logits, limit=limit, worst=float(strayed.max()), is_routed=is_routed)


def disturb(model: nn.Module) -> None:
    """Make each product multiply its outputs by seeded noise around 1."""
    generator = torch.Generator().manual_seed(0)

    def add_noise(module: object, inputs: object, y: Tensor) -> Tensor:
        noise = torch.randn(y.shape, generator=generator).to(y.device)
        return (y * (1 + noise * _DISTURBANCE)).to(y.dtype)

    for product in _products(model):
        product.register_forward_hook(add_noise)


def divergence(expected: Tensor, logits: Tensor) -> float:
    """Return the mean over rows of KL(p || q) = sum(p (log p - log q)), where p is `expected`'s softmax."""
    log_p = expected.float().log_softmax(-1)
    log_q = logits.float().log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def distances(logits: Tensor, expected: Tensor) -> Tensor:
    """Return |logits - expected| / |expected| for each row. Unrelated logits give about 1.4.

    Each row's mean is taken off first, because adding a constant to logits changes no probability.
    """
    logits = logits - logits.mean(-1, keepdim=True)
    expected = expected - expected.mean(-1, keepdim=True)
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
