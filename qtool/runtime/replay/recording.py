"""Records a decoder's steps on a GPU as lists of launches, without running them.

The activations are meta tensors, which have shapes but no memory. The weights and the cache are real.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qtool.errors import UnavailableError
from qtool.kernels import Backend
from qtool.kernels.gpu import ops, optimizations, sampling_ops
from qtool.kernels.gpu.launch import Launch, recording
from qtool.models.cache import Cache
from qtool.models.config import DecoderConfig
from qtool.models.decoder import Decoder
from qtool.models.step import ALL_ROWS, Span, Step
from qtool.runtime.replay.inputs import InputLayout, StepShape


class Recordable(Protocol):
    """A `Decoder`, or one rank's part of it."""

    config: DecoderConfig
    backend: Backend

    def hidden(self, step: Step, cache: Cache) -> Tensor: ...

    def uncast_logits(self, hidden: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Collective:
    """An exchange among the ranks, which overwrites its one argument."""

    function: Callable[[Tensor], object]
    arguments: tuple[Tensor]

    def run(self) -> None:
        self.function(*self.arguments)


Operation = Launch | Collective
_operations: ContextVar[list[Operation] | None] = ContextVar("operations", default=None)


@dataclass(frozen=True, kw_only=True)
class Program:
    """The work of a fixed number of tokens, and the tensors that its caller writes or reads."""

    operations: list[Operation]
    inputs: Tensor
    """What the caller writes before the operations run."""
    hidden: Tensor
    """The last residual stream, [tokens, hidden]."""
    logits: Tensor
    """[rows, vocabulary]."""
    drawn: Tensor | None = None
    """Each row's next token, if the program samples. It then leaves those as its own ids too."""

    @property
    def launches(self) -> list[Launch]:
        return [operation for operation in self.operations if isinstance(operation, Launch)]

    def overlapping_launches(self) -> set[Launch]:
        """Return the launches that may start before the one ahead of them ends. That must be ours too."""
        pairs = zip(self.operations, self.operations[1:], strict=False)
        return {
            launch
            for previous, launch in pairs
            if isinstance(previous, Launch) and isinstance(launch, Launch) and launch.dependent
        }


def storage_id(tensor: Tensor) -> int:
    """Return a number for a tensor's storage, which its views share. A meta tensor has no address."""
    return id(tensor.untyped_storage())


class _RefuseTorchArithmetic(TorchFunctionMode):
    """Lets torch allocate tensors and take views of them. Anything else would be missing from a program."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = function.__name__

        is_in_place = name.endswith("_") and not name.endswith("__")
        writes = is_in_place or name == "__setitem__" or "out" in kwargs
        given = {storage_id(argument) for argument in args if isinstance(argument, Tensor)}
        outputs = result if isinstance(result, tuple | list) else [result]
        allocates = any(isinstance(output, Tensor) and storage_id(output) not in given for output in outputs)
        if writes or (allocates and "empty" not in name):
            raise UnavailableError(f"A recorded step cannot hold torch's {name}. See 'qtool doctor'.")
        return result


@contextmanager
def _recording_operations() -> Iterator[list[Operation]]:
    with torch.no_grad(), recording() as launches, _RefuseTorchArithmetic():
        operations = cast(list[Operation], launches)  # The collectives go into the same list, in their turn.
        token = _operations.set(operations)
        try:
            yield operations
        finally:
            _operations.reset(token)


def exchange(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Run a collective that overwrites a tensor and returns it. While a step is recorded, only list it."""
    operations = _operations.get()
    if operations is None:
        return function(tensor)
    operations.append(Collective(function, (tensor,)))
    return tensor


def layout_for(shape: StepShape, cache: Cache, *, samples: bool = False) -> InputLayout:
    """Only a step that has one token for each sequence can feed its draws to itself."""
    return InputLayout(shape, has_slots=len(cache.slots) > 1, has_draws=samples and shape.is_decoding)


def record_step(
    decoder: Recordable,
    cache: Cache,
    shape: StepShape,
    *,
    samples: bool = False,
    head: Callable[[Tensor], Tensor] | None = None,
) -> Program:
    """Record a step, whose inputs are those of inputs.py.

    Unless another `head` is given, the logits have the activations' dtype, which sampling needs.
    """
    head = head or decoder.uncast_logits
    inputs = layout_for(shape, cache, samples=samples).new_inputs()
    step = Step(
        tokens=inputs.ids[None],
        positions=inputs.positions,
        sequence_starts=inputs.sequence_starts,
        slots=inputs.slots,
        logit_rows=ALL_ROWS,
        spans=(Span(long_rope=shape.long_rope),),
    )
    histogram = None
    if inputs.draws is not None:
        histogram = sampling_ops.new_histogram(shape.tokens, decoder.backend.activation_dtype, cache.device)

    drawn = None
    with _recording_operations() as operations:
        hidden = decoder.hidden(step, cache)
        logits = head(hidden if shape.every_row else ops.take_rows(hidden, inputs.last_row))
        if inputs.draws is not None:
            drawn = sampling_ops.draw_tokens(logits, inputs.draws, histogram=histogram, next_ids=inputs.ids)
    return Program(operations=operations, inputs=inputs.whole, hidden=hidden, logits=logits, drawn=drawn)


def record_head(decoder: Decoder, rows: int) -> Program:
    """Record the last norm and the head alone. Their input is the residual stream."""
    hidden = torch.empty(rows, decoder.config.hidden, dtype=decoder.backend.activation_dtype, device="meta")
    with _recording_operations() as operations:
        logits = decoder.logits(hidden)
    return Program(operations=operations, inputs=hidden, hidden=hidden, logits=logits)


def token_launches(decoder: Decoder) -> list[Launch]:
    """Return the launches that generating replays for each token, with those of sampling. None is run."""
    samples = optimizations.enabled("graph-sampling")
    return record_step(decoder, decoder.new_cache(), StepShape(tokens=1), samples=samples).launches
