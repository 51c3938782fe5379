"""The engine, which runs all generation. Each of its steps serves all the answers that have a slot.

It keeps no record of what the cache holds, but asks the runner before each step. So a prompt reuses what an
earlier one left in its slot, and an answer stays right if something else has run the model in between.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple

from torch import Tensor

from qtool.errors import InputError
from qtool.models.step import ALL_ROWS
from qtool.runtime.ahead import DecodingAhead
from qtool.runtime.answer import Answer
from qtool.runtime.generation import Completion, Request
from qtool.runtime.runners.base import LOGITS_CHUNK, PREFILL_CHUNK, Runner
from qtool.runtime.runners.cuda_graph import GraphRunner
from qtool.runtime.speculation.drafter import Drafter
from qtool.runtime.speculation.speculator import Speculator
from qtool.tokenizers import Tokenizer

# While any answer is decoding, a step takes only this many tokens of prompts, so that its text keeps coming.
INTERLEAVED_CHUNK = 128


class _Part(NamedTuple):
    """The positions of one answer that a step runs."""

    answer: Answer
    start: int
    end: int
    wants_every_row: bool

    @property
    def row_count(self) -> int:
        return self.end - self.start if self.wants_every_row else 1


class Engine:
    """One thread at a time may use it. Only `prepare` is safe in others."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, drafter: Drafter | None = None) -> None:
        """The drafter works while only one answer has a slot. Several share the cost of a step anyway."""
        self.runner = runner
        self.tokenizer = tokenizer
        self.waiting: deque[Answer] = deque()
        self.running: list[Answer] = []
        slots = runner.cache.slots
        # The slot that is least worth keeping comes first.
        self._free_slots = sorted(range(len(slots)), key=lambda slot: len(slots[slot].tokens))
        self._speculator = Speculator(runner, drafter) if drafter else None
        self._is_drafter_started = False
        self._ahead = DecodingAhead(runner) if isinstance(runner, GraphRunner) and runner.samples else None

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    def prepare(self, request: Request) -> Answer:
        runner = self.runner
        return Answer(
            request, self.tokenizer, vocab_size=runner.vocab_size, max_seq_length=runner.max_seq_length
        )

    def submit(self, answer: Answer) -> None:
        self.waiting.append(answer)

    def cancel(self, answer: Answer) -> None:
        """Drop an answer, and free its slot. One that has ended is left alone."""
        if answer in self.running:
            self._release(answer)
        elif answer in self.waiting:
            self.waiting.remove(answer)

    def complete(self, request: Request, on_text: Callable[[str], object] | None = None) -> Completion:
        """Run one request to its end."""
        answer = self.prepare(request)
        with closing(self.run(answer)) as steps:
            for _ in steps:
                if on_text:
                    on_text(answer.read())
        return answer.completion()

    def complete_all(self, requests: Sequence[Request]) -> list[Completion]:
        """Run some requests to their ends. An answer may be large, so each is made once it can start."""
        unstarted = deque(enumerate(requests))
        indices: dict[Answer, int] = {}
        completions: dict[int, Completion] = {}
        try:
            while unstarted or indices:
                while unstarted and len(indices) < len(self.runner.cache.slots):
                    index, request = unstarted.popleft()
                    answer = self.prepare(request)
                    indices[answer] = index
                    self.submit(answer)
                for answer in self.step():
                    if answer.is_over:
                        completions[indices.pop(answer)] = answer.completion()
        finally:
            for answer in indices:
                self.cancel(answer)
        return [completions[index] for index in range(len(requests))]

    def run(self, answer: Answer) -> Generator[None, None, None]:
        """Run an answer to its end, and yield whenever it has grown. Closing the generator cancels it."""
        self.submit(answer)
        try:
            while not answer.is_over:
                if answer in self.step():
                    if answer.error:
                        raise answer.error
                    yield
        finally:
            self.cancel(answer)

    def step(self) -> list[Answer]:
        """Run the model once, and return the answers that have grown or ended. It must not be idle."""
        while self.waiting and self._free_slots:
            self._admit(self.waiting.popleft())
        changed = self._decode_ahead() or self._decode_from_logits()
        for answer in changed:
            if answer.is_over:
                self._release(answer)
        return changed

    def _decode_ahead(self) -> list[Answer]:
        """Return the answers that a GPU has drawn a token for. There are none where it cannot."""
        if self._ahead is None:
            return []
        is_drafting = self._speculator is not None and len(self.running) == 1
        changed = self._ahead.step(self.running, may_queue=not is_drafting)
        if changed:
            self._is_drafter_started = False
        return changed

    def _decode_from_logits(self) -> list[Answer]:
        first = self.running[0]
        if len(self.running) == 1 and first.drawn:
            self._decode_alone(first)
            return [first]
        return self._run_together()

    def _admit(self, answer: Answer) -> None:
        slot = self._choose_slot(answer.ids)
        self._free_slots.remove(slot)
        self.running.append(answer)
        answer.begin(slot)

    def _release(self, answer: Answer) -> None:
        self.running.remove(answer)
        self._free_slots.append(answer.slot)

    def _choose_slot(self, prompt: Sequence[int]) -> int:
        """Return the free slot that shares most with the prompt, or else the one that has rested longest.

        A few shared tokens, such as a template's first ones, are not worth the loss of a conversation.
        """
        shared = {slot: self.runner.cached_prefix_length(prompt, slot) for slot in self._free_slots}
        best = max(shared, key=shared.__getitem__)
        is_worth_it = 2 * shared[best] >= min(len(prompt), self.runner.cache.length(best))
        return best if is_worth_it else self._free_slots[0]

    def _decode_alone(self, answer: Answer) -> None:
        try:
            if self._speculator:
                if not self._is_drafter_started:
                    self._start_drafter(answer)
                self._speculator.step(answer)
            else:
                answer.draw(self.runner.logits_after(answer.ids, answer.slot))
        except InputError as error:
            answer.fail(error)

    def _start_drafter(self, answer: Answer) -> None:
        """The drafter is given the tokens that the model has run."""
        assert self._speculator is not None
        self._speculator.start(answer.ids[:-1] if answer.drawn else answer.ids)
        self._is_drafter_started = True

    def _run_together(self) -> list[Answer]:
        self._is_drafter_started = False
        parts = self._plan()
        logits = self._run_parts(parts)
        changed = []
        first_row = 0
        for part in parts:
            rows = logits[first_row : first_row + part.row_count]
            first_row += part.row_count
            drawn_before = part.answer.drawn
            try:
                self._take(part, rows)
            except InputError as error:
                part.answer.fail(error)
            if part.answer.is_over or part.answer.drawn > drawn_before:
                changed.append(part.answer)
        return changed

    def _plan(self) -> list[_Part]:
        """Give each decoding answer its one token, and the prompts a chunk, in the order of their arrival."""
        is_any_decoding = any(answer.drawn for answer in self.running)
        budget = INTERLEAVED_CHUNK if is_any_decoding else PREFILL_CHUNK
        parts = []
        for answer in self.running:
            is_prompt = not answer.drawn
            is_scoring = is_prompt and answer.request.scores_prompt
            # A cached token has no logits left, so scoring goes on from the last token that it has scored.
            reusable = len(answer.prompt_logprobs) if is_scoring else len(answer.ids) - 1
            start = self.runner.rewind(answer.ids, answer.slot, reusable=reusable, is_prompt=is_prompt)
            end = start + 1
            if end < len(answer.ids):
                if budget <= 0:
                    continue
                most = min(budget, LOGITS_CHUNK) if is_scoring else budget
                end = self.runner.chunk_end(answer.ids, answer.slot, most=most, is_prompt=is_prompt)
                budget -= end - start
            parts.append(_Part(answer, start, end, wants_every_row=is_scoring))
        return parts

    def _run_parts(self, parts: Sequence[_Part]) -> Tensor:
        """Return the logits of each part's last token, or of all its tokens if it wants them."""
        ids = {part.answer.slot: part.answer.ids[part.start : part.end] for part in parts}
        rows: list[int] = []
        token_count = 0
        for part in parts:
            token_count += part.end - part.start
            rows += range(token_count - part.row_count, token_count)
        cache = self.runner.cache
        if len(rows) == token_count:
            return self.runner.run(cache.step(ids, ALL_ROWS))
        return self.runner.run(cache.step(ids) if len(rows) == len(parts) else cache.step(ids, rows))

    def _take(self, part: _Part, rows: Tensor) -> None:
        answer = part.answer
        if part.wants_every_row:
            answer.score_prompt(rows.cpu(), part.start)
        if part.end < len(answer.ids):
            return
        if not answer.request.max_new_tokens:
            answer.finish("max_new_tokens")
            return
        # This comes before the first token, since a draft model's prefill is no part of decoding's time.
        if self._speculator and len(self.running) == 1:
            self._start_drafter(answer)
        answer.draw(rows[-1])
