"""A runner turns tokens into logits, whatever kind of file holds the model.

Generation and evaluation are each written once, against this interface.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qtool.errors import InputError, option
from qtool.models.cache import Cache
from qtool.models.decoder import Decoder
from qtool.models.history import LONGEST_TRIAL, SHORT_STEP
from qtool.models.pretrained import check_ids
from qtool.models.ring import RING_SLACK
from qtool.models.rope import long_rope_after
from qtool.models.step import ALL_ROWS, LAST_ROW, Span, Step
from qtool.runtime.speculation.costs import StepCosts

PREFILL_CHUNK = RING_SLACK  # A step has at most this many tokens, which also bounds the activations' memory.
LOGITS_CHUNK = 128  # At most this many rows of logits exist at a time.


@dataclass(frozen=True)
class DraftObstacle:
    """Why a runner does not check drafts unless it is asked to."""

    cause: str
    is_absolute: bool = False
    """Whether a draft could never save time. Otherwise it may, but may also change a logit's last bits."""


BATCH_DEPENDENT = DraftObstacle("only on qtool's CPU kernels are logits the same however tokens are batched")


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    shorter, longer = sorted((first, second), key=len)
    if longer[: len(shorter)] == shorter:  # This is so at every step of decoding, and it is quick to see.
        return len(shorter)
    pairs = enumerate(zip(shorter, longer, strict=False))
    return next((index for index, (one, other) in pairs if one != other), len(shorter))


def _tail_start(prompt: Sequence[int]) -> int:
    """A recurrent model runs a prompt's last few tokens as a step of their own, which leaves a snapshot here.

    Another sample goes back there. So does a chat's next turn, if its template words the start of an answer
    differently once that is in the past.
    """
    return max(len(prompt) - SHORT_STEP, 0)


class _ReusedStep:
    """The step of one token, on the CPU, which is filled in place for each token.

    Decoding sweeps all the weights through the CPU's caches, after which making tensors is slow.
    """

    def __init__(self) -> None:
        self._numbers = array("q", [0, 0, 0])
        token, position, slot = torch.frombuffer(self._numbers, dtype=torch.int64).split(1)
        self._span = Span()
        self._step = Step(
            tokens=token[None],
            positions=position,
            sequence_starts=torch.tensor([0, 1]),
            slots=slot,
            logit_rows=ALL_ROWS,
            spans=(self._span,),
        )

    def fill(self, ids: Sequence[int], position: int, slot: int, long_rope: bool) -> Step:
        self._numbers[0] = ids[0]
        self._numbers[1] = position
        self._numbers[2] = slot
        self._span.slot = slot
        self._span.ids = ids
        self._span.start = position
        self._span.long_rope = long_rope
        return self._step


class Runner(ABC):
    """A model and its cache. `run` takes any step, and the other methods work on the sequence in one slot."""

    vocab_size: int
    max_seq_length: int
    kernels: list[str]
    """The names of the kernels that are really in use."""
    cache: Cache
    device = torch.device("cpu")
    long_rope_after: int | None = None
    """The length beyond which a sequence takes LongRoPE's long factors."""
    draft_obstacle: DraftObstacle | None = BATCH_DEPENDENT

    @abstractmethod
    def run(self, step: Step) -> Tensor:
        """Append a step to the cache, and return float32 logits [len(logit_rows), vocabulary]."""

    @property
    def is_recurrent(self) -> bool:
        """Whether the model can go back only to a snapshot, and must run the tokens after that again."""
        return self.cache.is_recurrent

    @cached_property
    def step_costs(self) -> StepCosts:
        return StepCosts()

    def cached_prefix_length(self, ids: Sequence[int], slot: int = 0) -> int:
        """Return how many of the first ids the cache holds already."""
        return common_prefix_length(self.cache.slots[slot].tokens, ids)

    def rewind(self, sequence: Sequence[int], slot: int, *, reusable: int, is_prompt: bool) -> int:
        """Cut a slot to a start of the sequence, of up to `reusable` tokens, and return its length."""
        record = self.cache.slots[slot]
        start = self.cached_prefix_length(sequence[:reusable], slot)
        has_same_rope = record.long_rope == self.cache.needs_long_rope(len(sequence))
        if start == len(record.tokens) and has_same_rope and not record.is_midway:
            return start
        if is_prompt and self.is_recurrent:
            start = min(start, _tail_start(sequence))
        return self.cache.truncate(slot, start, len(sequence))

    def chunk_end(self, sequence: Sequence[int], slot: int, *, most: int, is_prompt: bool) -> int:
        """Return where the next step should end, to add up to `most` of a sequence's tokens to its slot."""
        if not self._can_split(slot):
            return len(sequence)
        start = self.cache.length(slot)
        has_tail = is_prompt and self.is_recurrent and start < _tail_start(sequence)
        return min(start + most, _tail_start(sequence) if has_tail else len(sequence))

    def logits_after(self, sequence: Sequence[int], slot: int = 0) -> Tensor:
        """Return the next token's logits. Only the last token, and those that the cache lacks, are run."""
        self._check_length(sequence, len(sequence))
        start = self.rewind(sequence, slot, reusable=len(sequence) - 1, is_prompt=True)
        while (end := self.chunk_end(sequence, slot, most=PREFILL_CHUNK, is_prompt=True)) < len(sequence):
            check_ids(sequence[start:end], self.vocab_size)
            self.run(self.cache.step({slot: sequence[start:end]}))
            start = end
        return self.advance(sequence[start:], start, slot)

    def room_for_draft(self, length: int) -> int:
        """Return how many tokens can be checked after `length` others, with the RoPE that those have."""
        if self.long_rope_after is not None and length <= self.long_rope_after:
            return min(self.long_rope_after, self.max_seq_length) - length
        return self.max_seq_length - length

    def logits_along(self, sequence: Sequence[int], draft: Sequence[int], slot: int = 0) -> Sequence[Tensor]:
        """Return the logits after a sequence, and after each token of a draft that follows it.

        They come from one step. That also runs the few tokens which a recurrent state loses when it goes back
        from the last draft, unless it would then be longer than LONGEST_TRIAL.
        """
        start = len(sequence) - 1
        if self.cached_prefix_length(sequence[:start], slot) < start:
            self.logits_after(sequence, slot)
        ids = [sequence[start], *draft]
        kept = self._prepare(ids, start, slot, may_lack=LONGEST_TRIAL)
        if kept < start and start - kept + len(ids) > LONGEST_TRIAL:
            self.run(self.cache.step({slot: sequence[kept:start]}, trials=[slot]))
            kept = start
        if kept == start and not draft:
            return [self.advance(ids, start, slot)]
        logit_rows = ALL_ROWS if kept == start else slice(start - kept, None)
        step = self.cache.step({slot: [*sequence[kept:start], *ids]}, logit_rows, trials=[slot])
        return self.run(step).unbind()

    def advance(self, ids: Sequence[int], start: int, slot: int = 0) -> Tensor:
        """Run `ids` from position `start`, forgetting all later ones, and return the next token's logits."""
        self._prepare(ids, start, slot)
        if len(ids) == 1 and self.device.type == "cpu":
            return self.run(self._reused_step.fill(ids, start, slot, self.cache.slots[slot].long_rope))[0]
        for step in self._steps(ids, PREFILL_CHUNK, LAST_ROW, slot):
            logits = self.run(step)
        return logits[0]

    def advance_to_cpu(self, ids: Sequence[int], start: int) -> Tensor:
        """Do as `advance` does, and bring the logits to the CPU."""
        return self.advance(ids, start).cpu()

    @torch.inference_mode()
    def every_logit(self, ids: Sequence[int], start: int = 0) -> Iterator[Tensor]:
        """Run `ids` from position `start`, and yield the logits after each, LOGITS_CHUNK rows at a time."""
        self._prepare(ids, start)
        for step in self._steps(ids, LOGITS_CHUNK, ALL_ROWS):
            yield self.run(step).cpu()

    @cached_property
    def _reused_step(self) -> _ReusedStep:
        return _ReusedStep()

    def _can_split(self, slot: int) -> bool:
        """Tell whether a slot's next tokens may be run in several steps."""
        return True

    def _steps(self, ids: Sequence[int], size: int, logit_rows: slice, slot: int = 0) -> Iterator[Step]:
        """Yield the steps that append `ids` to a slot. Each must run before the next is made."""
        if not self._can_split(slot):
            size = max(size, len(ids))
        for first in range(0, len(ids), size):
            yield self.cache.step({slot: ids[first : first + size]}, logit_rows)

    def _check_length(self, ids: Sequence[int], length: int) -> None:
        if not ids or length > self.max_seq_length:
            raise InputError(
                f"This model runs 1 to {self.max_seq_length} tokens, and was given {length}. "
                f"Shorten the text, or raise {option('max_seq_length')} if the model was made for more "
                "(an artifact's is set when it is exported)."
            )

    def _prepare(self, ids: Sequence[int], start: int, slot: int = 0, *, may_lack: int = 0) -> int:
        """Check the ids, make the slot hold the tokens before `start`, and return how many it holds.

        It holds fewer only if the caller offers to run the last `may_lack` of them itself.
        """
        length = start + len(ids)
        self._check_length(ids, length)
        check_ids(ids, self.vocab_size)
        long_rope = self.cache.needs_long_rope(length)
        record = self.cache.slots[slot]
        if start != len(record.tokens) or long_rope != record.long_rope or record.is_midway:
            return self._go_back(start, slot, final_length=length, may_lack=may_lack)
        return start

    def _go_back(self, start: int, slot: int, *, final_length: int, may_lack: int) -> int:
        """Cut a slot to `start` tokens, and run again those of them that the cache could not keep.

        A recurrent state or a ring may fall back to a snapshot. LongRoPE turns every position by the factors
        of the whole sequence's length, so where those change, nothing is kept, as in transformers.
        """
        earlier = self.cache.slots[slot].tokens[:start]
        if len(earlier) < start:
            raise ValueError(f"the cache holds {len(earlier)} tokens, so it cannot go on from {start}")
        kept = self.cache.truncate(slot, start, final_length)
        if start - kept <= may_lack:
            return kept
        for step in self._steps(earlier[kept:], PREFILL_CHUNK, LAST_ROW, slot):
            self.run(step)
        return start


class EagerRunner(Runner):
    """Runs a decoder from Python."""

    def __init__(self, decoder: Decoder, slots: int = 1) -> None:
        self.decoder = decoder
        self.cache = decoder.new_cache(slots)
        self.vocab_size = decoder.config.vocab_size
        self.max_seq_length = decoder.capacity
        self.kernels = sorted(decoder.backend.used)
        self.device = decoder.backend.device
        self.long_rope_after = long_rope_after(decoder.config, decoder.capacity)
        if decoder.backend.is_batch_invariant:
            self.draft_obstacle = None

    def keep_streams(self) -> Tensor:
        """Empty the cache, and from now on keep each token's last residual stream for an MTP head."""
        self.cache.clear()
        shape = (len(self.cache.slots), self.max_seq_length, self.decoder.config.hidden)
        self.cache.streams = torch.empty(
            shape, dtype=self.decoder.backend.activation_dtype, device=self.device
        )
        return self.cache.streams

    def run(self, step: Step) -> Tensor:
        with torch.inference_mode():
            return self.decoder(step, self.cache)

    @torch.inference_mode()
    def every_logit(self, ids: Sequence[int], start: int = 0) -> Iterator[Tensor]:
        """The blocks take longer steps than the head does, since their outputs are much smaller."""
        self._prepare(ids, start)
        for step in self._steps(ids, PREFILL_CHUNK, ALL_ROWS):
            self.cache.begin(step)
            hidden = self.decoder.hidden(step, self.cache)
            self.cache.commit(step)
            for rows in hidden.split(LOGITS_CHUNK):
                yield self.decoder.logits(rows).cpu()


class ArtifactRunner(Runner):
    """Runs a model that has one sequence's state inside it, so that the cache only records its tokens."""

    draft_obstacle: DraftObstacle | None = DraftObstacle(
        "this file gives the logits of one token at a time", is_absolute=True
    )

    @cached_property
    def cache(self) -> Cache:  # type: ignore[override]
        return Cache(
            [],
            slots=1,
            capacity=self.max_seq_length,
            device=self.device,
            long_rope_after=self.long_rope_after,
        )

    @abstractmethod
    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """Take int64 [1, S] and [S], and return the last position's float32 logits [1, vocabulary].

        A .so or .pt2 whose manifest has `logits_per_row` also takes the tokens as [R, T], with R x T
        positions, and gives R rows of logits: those of each row's last token.
        """

    def run(self, step: Step) -> Tensor:
        self.cache.begin(step)
        if step.logit_rows is LAST_ROW or (step.logit_rows is ALL_ROWS and len(step.spans[0].ids) == 1):
            logits = self.forward(step.tokens, step.positions)
        else:
            logits = self._run_row_by_row(step)
        self.cache.commit(step)
        return logits

    def _run_row_by_row(self, step: Step) -> Tensor:
        """End a call of `forward` at each row whose logits are wanted."""
        count = len(step.positions)
        wanted = set(step.select(torch.arange(count, device=self.device)).tolist())
        logits = [torch.empty(0, self.vocab_size, device=self.device)]
        first = 0
        for last in sorted(wanted | {count - 1}):
            rows = slice(first, last + 1)
            found = self.forward(step.tokens[:, rows].clone(), step.positions[rows].clone())
            if last in wanted:
                logits.append(found)
            first = last + 1
        return torch.cat(logits)
