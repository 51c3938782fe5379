"""Gives each activation of a recorded program a place in one allocation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtool.kernels.sizes import round_up
from qtool.runtime.replay.recording import Program, storage_id

_ALIGNMENT = 256  # The driver aligns its own allocations to this many bytes.


class _Allocation(NamedTuple):
    start: int
    end: int
    last_use: int


def allocated_bytes(tensor: Tensor) -> int:
    return round_up(tensor.untyped_storage().nbytes(), _ALIGNMENT)


def _activations_in_time(program: Program) -> list[list[Tensor]]:
    """List the activations that are used at each moment: before the operations, by each, and after them."""
    moments = [[program.inputs]]
    for operation in program.operations:
        tensors = [argument for argument in operation.arguments if isinstance(argument, Tensor)]
        moments.append([tensor for tensor in tensors if tensor.is_meta])
    outputs = (program.hidden, program.logits, program.drawn)
    moments.append([tensor for tensor in outputs if tensor is not None])
    return moments


def _first_fit(size: int, live: Sequence[_Allocation], start: int) -> int:
    """Return the lowest offset from `start` at which `size` bytes overlap none of `live`."""
    offset = start
    for allocation in sorted(live):
        if offset + size <= allocation.start:
            break
        offset = allocation.end
    return offset


def place_activations(program: Program, start: int) -> tuple[dict[int, int], int]:
    """Return each activation's offset by its `storage_id`, and the end of them all.

    An activation's memory is used again once its last reader has run.
    """
    moments = _activations_in_time(program)
    last_use = {storage_id(tensor): moment for moment, tensors in enumerate(moments) for tensor in tensors}
    offsets: dict[int, int] = {}
    live: list[_Allocation] = []
    end = start
    for moment, tensors in enumerate(moments):
        live = [allocation for allocation in live if allocation.last_use >= moment]
        for tensor in tensors:
            storage = storage_id(tensor)
            if storage in offsets:
                continue
            size = allocated_bytes(tensor)
            offset = _first_fit(size, live, start)
            offsets[storage] = offset
            live.append(_Allocation(start=offset, end=offset + size, last_use=last_use[storage]))
            end = max(end, offset + size)
    return offsets, end


def with_memory(program: Program, device: torch.device) -> Program:
    """Return a program that can run: its activations are views of one new tensor on the device."""
    offsets, size = place_activations(program, start=0)
    memory = torch.empty(size, dtype=torch.uint8, device=device)

    def placed(argument: Any) -> Any:
        if not isinstance(argument, Tensor) or not argument.is_meta:
            return argument
        start = offsets[storage_id(argument)] // argument.itemsize + argument.storage_offset()
        return memory.view(argument.dtype).as_strided(argument.shape, argument.stride(), start)

    return Program(
        operations=[
            replace(operation, arguments=tuple(map(placed, operation.arguments)))
            for operation in program.operations
        ],
        inputs=placed(program.inputs),
        hidden=placed(program.hidden),
        logits=placed(program.logits),
        drawn=placed(program.drawn),
    )
