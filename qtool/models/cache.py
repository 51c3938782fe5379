"""The owner of all that a model remembers of its sequences. Dropping a cache frees that memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from qtool.models.step import LAST_ROW, Span, Step

MOST_SNAPSHOTS = 4  # A slot keeps this many copies of its recurrent state, and forgets the oldest.


def _ascend_within(rows: Sequence[int], count: int) -> bool:
    """Return whether the rows strictly ascend, and all lie in range(count)."""
    return all(earlier < later for earlier, later in pairwise([-1, *rows, count]))


class RecurrentState:
    """Tensors of the shape [slots, ...] that each token updates in place. An empty slot is all zeros."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __getitem__(self, slot: int) -> list[Tensor]:
        return [tensor[slot] for tensor in self.tensors]


@dataclass
class Slot:
    """The record of one sequence."""

    tokens: list[int] = field(default_factory=list)
    """The tokens that the states have seen. Their count is the only record of the sequence's length."""
    long_rope: bool = False
    """Whether the sequence has LongRoPE's long factors. It may change only while the slot is empty."""
    is_midway: bool = False
    """Whether a step has begun and not ended, which leaves a recurrent state at no known length."""
    snapshots: dict[int, list[Tensor]] = field(default_factory=dict)
    """Copies of the recurrent states, by the length at which they were taken."""


class Cache:
    """The states of a model's branches, for `slots` sequences of up to `capacity` tokens.

    A KV cache goes back to any length for free, since later positions are overwritten. A recurrent state can
    return only to a snapshot, and one is taken at both ends of every step of several tokens.
    """

    def __init__(
        self,
        states: Sequence[Any],
        *,
        slots: int,
        capacity: int,
        device: torch.device,
        long_rope_after: int | None = None,
    ) -> None:
        """`long_rope_after` is the length beyond which a slot must have LongRoPE's long factors."""
        self._long_rope_after = long_rope_after
        self.states = states
        self.slots = [Slot() for _ in range(slots)]
        self.capacity = capacity
        self.device = device
        self._recurrent = [state for state in states if isinstance(state, RecurrentState)]

    def length(self, slot: int) -> int:
        return len(self._record(slot).tokens)

    def needs_long_rope(self, length: int) -> bool:
        return self._long_rope_after is not None and length > self._long_rope_after

    def step(self, ids: Mapping[int, Sequence[int]], logit_rows: Sequence[int] | slice | None = None) -> Step:
        """Return the step that appends `ids[slot]` to each slot.

        By default, it asks for the logits after each sequence's last token.
        """
        spans = [self._next_span(slot, own) for slot, own in ids.items()]
        ends = list(accumulate(len(span.ids) for span in spans))
        if not spans or not all(span.ids for span in spans):
            raise ValueError("a step needs a sequence, and each of its sequences needs a token")
        if logit_rows is None:
            logit_rows = LAST_ROW if len(spans) == 1 else [end - 1 for end in ends]
        elif not isinstance(logit_rows, slice) and not _ascend_within(logit_rows, ends[-1]):
            raise ValueError(f"logit_rows must ascend, within the step's {ends[-1]} rows")
        return Step.of(spans, self.device, logit_rows)

    def begin(self, step: Step) -> None:
        """Check that a step continues its slots. This comes before the step changes any state."""
        if len({span.slot for span in step.spans}) < len(step.spans):
            raise ValueError("a step cannot have two sequences in one slot")
        for span in step.spans:
            slot = self._record(span.slot)
            if slot.is_midway:
                raise ValueError(
                    f"slot {span.slot} is in the middle of a step, so it must be truncated first"
                )
            if span.start != len(slot.tokens):
                raise ValueError(f"slot {span.slot} holds {len(slot.tokens)} tokens, not {span.start}")
            if not 0 < len(span.ids) <= self.capacity - span.start:
                raise ValueError(f"slot {span.slot} cannot take {len(span.ids)} more tokens")
            if slot.tokens and span.long_rope != slot.long_rope:
                raise ValueError(f"slot {span.slot} was filled with LongRoPE's other factors")
            if not span.long_rope and self.needs_long_rope(span.start + len(span.ids)):
                raise ValueError(f"slot {span.slot} must be filled again with LongRoPE's long factors")
        for span in step.spans:
            if self._recurrent and len(span.ids) > 1:
                self._snapshot(span.slot)
            self.slots[span.slot].is_midway = True
            self.slots[span.slot].long_rope = span.long_rope

    def commit(self, step: Step) -> None:
        """Record that the states have seen a step."""
        for span in step.spans:
            slot = self.slots[span.slot]
            slot.tokens += span.ids
            slot.is_midway = False
            if self._recurrent and len(span.ids) > 1:
                self._snapshot(span.slot)

    def truncate(self, slot: int, length: int, final_length: int | None = None) -> int:
        """Forget all but the first `length` tokens of a slot, and return how many were really kept.

        `final_length` is the length to which the sequence is about to grow, if it is known. LongRoPE turns
        every position by the factors of that length, so where those change, nothing is kept.
        """
        if length < 0:
            raise ValueError(f"slot {slot} cannot be cut to {length} tokens")
        record = self._record(slot)
        length = min(length, len(record.tokens))
        long_rope = self.needs_long_rope(final_length or length)
        if long_rope != record.long_rope:
            length = 0
        if self._recurrent and (record.is_midway or length < len(record.tokens)):
            record.is_midway = True  # It stays so if the restoring is interrupted.
            length = self._restore(slot, length)
        del record.tokens[length:]
        record.long_rope = long_rope
        record.is_midway = False
        return length

    def _record(self, slot: int) -> Slot:
        """Python would count a negative slot from the end, and a GPU kernel would write before the cache."""
        if not 0 <= slot < len(self.slots):
            raise ValueError(f"the cache has slots 0 to {len(self.slots) - 1}, and no slot {slot}")
        return self.slots[slot]

    def _next_span(self, slot: int, ids: Sequence[int]) -> Span:
        record = self._record(slot)
        starts_long = not record.tokens and self.needs_long_rope(len(ids))
        return Span(slot, start=len(record.tokens), ids=ids, long_rope=record.long_rope or starts_long)

    def _recurrent_tensors(self, slot: int) -> list[Tensor]:
        return [tensor for state in self._recurrent for tensor in state[slot]]

    def _snapshot(self, slot: int) -> None:
        snapshots = self.slots[slot].snapshots
        length = self.length(slot)
        if length > 0 and length not in snapshots:
            snapshots[length] = [tensor.clone() for tensor in self._recurrent_tensors(slot)]
        if len(snapshots) > MOST_SNAPSHOTS:
            del snapshots[min(snapshots)]

    @torch.inference_mode()
    def _restore(self, slot: int, most: int) -> int:
        """Return to the latest snapshot of up to `most` tokens, or else to the start. Return its length."""
        record = self.slots[slot]
        record.snapshots = {length: saved for length, saved in record.snapshots.items() if length <= most}
        length = max(record.snapshots, default=0)
        for index, tensor in enumerate(self._recurrent_tensors(slot)):
            if length:
                tensor.copy_(record.snapshots[length][index])
            else:
                tensor.zero_()
        return length
