"""Gives an address to every tensor that a CUDA artifact's launches use.

The weights lie in the artifact's file. The state is one allocation, made at the first call:

    recurrent states and rings | whole KV caches | the running step's activations | the head's activations

What later tokens overwrite comes first, so that a snapshot is one copy. The head's activations are apart,
because it gathers its rows over several steps.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from qtool.kernels.cpu.arena import Arena
from qtool.kernels.gpu.driver import Argument
from qtool.models.cache import Cache, RecurrentState, RingState, StateBytes
from qtool.runtime.replay.activations import allocated_bytes, place_activations
from qtool.runtime.replay.recording import Program, storage_id


class Base(IntEnum):
    """What a value's offset is added to. A number, or a null pointer, is its own offset from zero."""

    ZERO = 0
    WEIGHTS = 1
    STATE = 2


class Value(NamedTuple):
    base: Base
    offset: int


class MemoryPlan:
    """Places the state at once, and each weight when `locate` first meets it."""

    def __init__(self, cache: Cache, steps: Sequence[Program], head: Program) -> None:
        self.weights = Arena()
        self._storages: dict[int, Value] = {}
        self.overwritten: list[StateBytes] = []
        self._cache_end = 0
        for state in cache.states:
            if isinstance(state, RecurrentState):
                self.overwritten += [self._place_state(tensor) for tensor in state.tensors]
            elif isinstance(state, RingState):
                place = self._place_state(state.tensor)
                self.overwritten.append(replace(place, window=state.window, positions=state.positions))
        for state in cache.states:
            if isinstance(state, Tensor):
                self._place_state(state)
        steps_end = max(self._place(step, start=self._cache_end) for step in steps)
        self.state_bytes = self._place(head, start=steps_end)

    def _place_state(self, tensor: Tensor) -> StateBytes:
        place = StateBytes(offset=self._cache_end, size=allocated_bytes(tensor))
        self._storages[storage_id(tensor)] = Value(Base.STATE, place.offset)
        self._cache_end += place.size
        return place

    def _place(self, program: Program, start: int) -> int:
        offsets, end = place_activations(program, start)
        for storage, offset in offsets.items():
            self._storages[storage] = Value(Base.STATE, offset)
        return end

    def locate(self, argument: Argument) -> Value:
        """Return a kernel's argument as the artifact stores it."""
        if argument is None:
            return Value(Base.ZERO, 0)
        if isinstance(argument, float):
            float32_bits = int.from_bytes(struct.pack("<f", argument), "little")
            return Value(Base.ZERO, float32_bits)
        if isinstance(argument, int):
            return Value(Base.ZERO, argument)
        storage = storage_id(argument)
        if storage not in self._storages:
            storage_bytes = argument.new_empty(0, dtype=torch.uint8).set_(argument.untyped_storage())
            self._storages[storage] = Value(Base.WEIGHTS, self.weights.add(storage_bytes.cpu()))
        base, offset = self._storages[storage]
        return Value(base, offset + int(argument.storage_offset()) * argument.itemsize)
