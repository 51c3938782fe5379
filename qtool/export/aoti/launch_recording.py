"""Records a decoder's steps on a GPU as lists of launches, without running them.

The activations are meta tensors, which have shapes but no memory. The weights and the cache are real.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qtool.errors import UnavailableError
from qtool.kernels.gpu import ops
from qtool.kernels.gpu.launch import Launch, recording
from qtool.models.cache import Cache
from qtool.models.decoder import Decoder
from qtool.models.step import ALL_ROWS, Step


@dataclass(frozen=True, kw_only=True)
class Program:
    """The launches for a fixed number of tokens, and the tensors that their caller writes or reads."""

    tokens: int
    launches: list[Launch]
    inputs: Tensor
    """What the caller writes before the launches run."""
    hidden: Tensor
    """The last residual stream, [tokens, hidden]."""
    logits: Tensor
    """The logits in float32, [rows, vocabulary]."""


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
            raise UnavailableError(f"A CUDA artifact cannot hold torch's {name}. See 'qtool doctor'.")
        return result


@torch.no_grad()
def record_step(decoder: Decoder, cache: Cache, tokens: int) -> Program:
    """Record a step of the sequence in slot 0, which gives one row of logits.

    Its inputs are int64: the ids, then their positions, then the row of the last token that is not padding.
    """
    inputs = torch.empty(2 * tokens + 1, dtype=torch.int64, device="meta")
    ids, positions, last_row = inputs.split([tokens, tokens, 1])
    with recording() as launches, _RefuseTorchArithmetic():
        hidden = decoder.hidden(Step(ids[None], positions, logit_rows=ALL_ROWS), cache)
        last_hidden = hidden if tokens == 1 else ops.take_rows(hidden, last_row)
        logits = ops.to_float32(decoder.uncast_logits(last_hidden))
    return Program(tokens=tokens, launches=launches, inputs=inputs, hidden=hidden, logits=logits)


@torch.no_grad()
def record_head(decoder: Decoder, rows: int) -> Program:
    """Record the last norm and the head alone. Their input is the residual stream."""
    hidden = torch.empty(rows, decoder.config.hidden, dtype=decoder.backend.activation_dtype, device="meta")
    with recording() as launches, _RefuseTorchArithmetic():
        logits = ops.to_float32(decoder.uncast_logits(hidden))
    return Program(tokens=rows, launches=launches, inputs=hidden, hidden=hidden, logits=logits)
