"""The self-tests that a graph and the sampling kernels pass before they are used.

Each returns the cause of a failure, or None.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtool.errors import first_line
from qtool.kernels.gpu import sampling_ops
from qtool.kernels.gpu.sampling_ops import Draw
from qtool.models.cache import Cache
from qtool.models.step import ALL_ROWS, Span, Step
from qtool.runtime.replay.graph import StepGraph
from qtool.runtime.replay.inputs import StepShape
from qtool.runtime.replay.recording import Recordable
from qtool.runtime.sampling import Sampler, Sampling

_TOLERANCE = 0.01  # A graph's logits must be this close to those of the same kernels launched one by one.
# Attention splits its keys and merges the parts only in a text of some length. Both runs of a trial read the
# same earlier rows, so those need no contents.
_TRIAL_POSITION = 200
_LIKELY_TOKENS = 48
_SETTINGS = (
    Sampling(),
    Sampling(temperature=0.8, min_p=0.1, seed=1),
    Sampling(temperature=1.5, top_k=30, top_p=0.9, seed=2),
    Sampling(temperature=1.0, top_p=0.8, min_p=0.2, seed=3),
)


def trial_spans(shape: StepShape, *, vocab_size: int, capacity: int) -> list[Span]:
    """Return a step that fills a shape. It has no zeros where it can help that, and its slots descend."""
    spans = []
    first_token = 1
    for slot in reversed(range(shape.sequences)):
        count = 1 if slot else shape.tokens - shape.sequences + 1
        ids = [(first_token + index) * vocab_size // (shape.tokens + 1) for index in range(count)]
        spans.append(
            Span(slot, start=min(_TRIAL_POSITION, capacity - count), ids=ids, long_rope=shape.long_rope)
        )
        first_token += count
    return spans


def run_eagerly(decoder: Recordable, cache: Cache, spans: Sequence[Span]) -> Tensor:
    """Return a trial's logits. Each run advances any recurrent state, so it starts from an empty cache."""
    cache.clear()
    return decoder.uncast_logits(decoder.hidden(Step.of(spans, cache.device, ALL_ROWS), cache))


def check_graph(graph: StepGraph, cache: Cache, *, spans: Sequence[Span], expected: Tensor) -> str | None:
    """Replay a trial, whose logits `run_eagerly` has given. A graph that samples must take the likeliest."""
    program = graph.program
    cache.clear()
    graph.replay(spans, [Draw(candidates=expected.shape[1])] * len(spans))
    if not program.logits.allclose(expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True):
        return "it gave other logits"
    logits = program.logits.float().cpu()
    if program.drawn is None or not logits.isfinite().all():
        return None
    likeliest = logits.numpy().argmax(1).tolist()
    if program.drawn.tolist() != likeliest or program.inputs[: len(spans)].tolist() != likeliest:
        return "it drew other tokens"
    return None


def _made_up_logits(rows: int, vocab_size: int, dtype: torch.dtype) -> Tensor:
    """A few tokens have nearly all the weight, so rounding cannot change a draw. Many of them are equal."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.full((rows, vocab_size), -40.0)
    ids = torch.randint(vocab_size, (rows, _LIKELY_TOKENS), generator=generator)
    values = torch.randint(-6, 7, ids.shape, generator=generator) / 4
    return logits.scatter_(1, ids, values).to(dtype)


def check_sampling(vocab_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Draw from made-up logits on the device, and on the host with the same random numbers."""
    samplers = []
    numbers: list[int] = []
    for settings in _SETTINGS:
        sampler = Sampler(settings, vocab_size)
        draw = sampler.planned_draw(vocab_size)
        assert draw is not None
        if sampling_ops.can_rank(dtype) or not draw.is_ranked:
            samplers.append(sampler)
            numbers += draw.encode()
    logits = _made_up_logits(len(samplers), vocab_size, dtype)
    expected = [sampler(row.float()) for sampler, row in zip(samplers, logits, strict=True)]

    histogram = sampling_ops.new_histogram(len(samplers), dtype, device)
    next_ids = torch.empty(len(samplers), dtype=torch.int64, device=device)
    try:
        tokens = sampling_ops.draw_tokens(
            logits.to(device), torch.tensor(numbers, device=device), histogram=histogram, next_ids=next_ids
        )
        is_right = tokens.tolist() == expected == next_ids.tolist()
    except Exception as error:  # Triton's compiler raises errors of many kinds.
        return first_line(error)
    if not is_right or (histogram is not None and histogram.cpu().any()):
        return "its kernels drew other tokens than the host does"
    return None
