"""One request's answer as it grows: drawing each token, turning it into text, and deciding when to stop."""

from bisect import bisect_right
from collections.abc import Iterable
from time import perf_counter

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.kernels.gpu.sampling_ops import NOT_FINITE, Draw
from qtool.models.pretrained import check_ids
from qtool.runtime.generation import Completion, Request, StopReason, check_prompt
from qtool.runtime.logprobs import TokenLogprob, logprob_of
from qtool.runtime.penalties import NO_PENALTIES, Penalizer
from qtool.runtime.sampling import Sampler, not_finite
from qtool.runtime.stops import StopFinder
from qtool.runtime.tool_calls import CallFinder
from qtool.tokenizers import Tokenizer


class Answer:
    """It knows nothing of other answers or of drafts. So the same logits always give it the same tokens."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, *, vocab_size: int, max_seq_length: int
    ) -> None:
        """Making one refuses a request that the model cannot run."""
        check_prompt(request.prompt, max_seq_length)
        check_ids([*request.prompt, *request.penalties.bias], vocab_size)
        self.request = request
        self.ids = list(request.prompt)
        """The prompt and the new tokens, without a stop token."""
        self.slot = -1
        self.is_over = False
        self.error: InputError | None = None
        """What ended the answer early, if the fault was its own."""
        self.drawn = 0
        """The new tokens, with any stop token."""
        self.drafted = 0
        self.accepted = 0
        self.prompt_logprobs: list[TokenLogprob] = []
        """These are of the prompt's tokens from the second on, if the request asks for them."""
        self.last_length = min(len(self.ids) + request.max_new_tokens - 1, max_seq_length)
        """The model runs at most this many tokens, since it never runs the last."""

        self._vocab_size = vocab_size
        self._stop_ids = tokenizer.stop_ids if request.stop_ids is None else request.stop_ids
        self._sample = Sampler(request.sampling, tokenizer.vocab_size, self._stop_ids)
        self._penalizer: Penalizer | None = None
        if request.penalties != NO_PENALTIES:
            self._penalizer = Penalizer(request.penalties, request.prompt, vocab_size)
        self._grammar = request.grammar.copy() if request.grammar else None

        markers = request.toolbox.form.markers if request.toolbox else ()
        self._stream = tokenizer.stream(request.prompt if request.continues else (), shown=markers)
        self._stop_finder = StopFinder(request.stops) if request.stops else None
        self._call_finder = CallFinder(request.toolbox) if request.toolbox else None
        self._pieces: list[str] = []
        self._pieces_read = 0
        self._decoded_length = 0  # This counts characters, with those that are held back.
        self._logprobs: list[TokenLogprob] = []
        self._logprob_ends: list[int] = []  # This has the text's length after each of those tokens.
        self._logprobs_read = 0

        self._stop_reason: StopReason | None = None
        self._start_time = self._first_token_time = self._end_time = 0.0

    def begin(self, slot: int) -> None:
        self.slot = slot
        self._start_time = perf_counter()

    def fail(self, error: InputError) -> None:
        self.error = error
        self.is_over = True

    def score_prompt(self, rows: Iterable[Tensor], start: int) -> None:
        """Take the logits after each of the prompt's tokens from position `start` on."""
        targets = self.request.prompt[start + 1 :]
        del self.prompt_logprobs[start:]
        for token, logits in zip(targets, rows, strict=False):
            self.prompt_logprobs.append(logprob_of(token, logits, top=self.request.logprobs or 0))

    def draw(self, logits: Tensor) -> int:
        """Choose the next token from its logits, and append it."""
        token = self._sample(self._adjusted(logits) if self._penalizer or self._grammar else logits)
        self._take(token, logits)
        return token

    def planned_draw(self, ahead: int = 0) -> Draw | None:
        """Return how a GPU can draw the next token, or a later one. It is None if the logits are needed."""
        if self._penalizer or self._grammar or self.request.logprobs is not None:
            return None
        return self._sample.planned_draw(self._vocab_size, ahead)

    def take_drawn(self, token: int) -> None:
        """Append the token that a GPU has drawn by `planned_draw`."""
        if token == NOT_FINITE:
            self.fail(not_finite())
            return
        self._sample.skip()
        self._take(token, logits=None)

    def _take(self, token: int, logits: Tensor | None) -> None:
        request = self.request
        if not self.drawn:
            self._first_token_time = perf_counter()
        self.drawn += 1
        is_stop = token in self._stop_ids
        if not is_stop:
            self._append(token)
        if request.logprobs is not None:
            assert logits is not None
            self._logprobs.append(logprob_of(token, logits, top=request.logprobs))
            self._logprob_ends.append(self._decoded_length + self._stream.is_within_character)

        if self._stop_finder and self._stop_finder.has_found:
            self.finish("stop_text")
        elif is_stop or (self._grammar and self._grammar.is_complete):
            self.finish("stop_token")
        elif len(self.ids) > self.last_length:
            self.finish("max_new_tokens" if self.drawn == request.max_new_tokens else "max_seq_length")

    def finish(self, reason: StopReason) -> None:
        self._end_time = perf_counter()
        if not self.drawn:
            self._first_token_time = self._end_time
        self._write(self._stream.flush())
        rest = self._stop_finder.flush() if self._stop_finder else ""
        if self._call_finder:
            rest = self._call_finder.push(rest) + self._call_finder.flush()
        self._pieces.append(rest)
        self._stop_reason = reason
        self.is_over = True

    def read(self) -> str:
        """Return the text that is new since the last call."""
        text = "".join(self._pieces[self._pieces_read :])
        self._pieces_read = len(self._pieces)
        return text

    def read_logprobs(self) -> list[TokenLogprob]:
        """Return the log-probabilities that are new since the last call."""
        first = self._logprobs_read
        self._logprobs_read = self._count_released_logprobs()
        return self._logprobs[first : self._logprobs_read]

    def completion(self) -> Completion:
        """Return the result of an answer that is over, or raise the error that ended it."""
        if self.error:
            raise self.error
        assert self._stop_reason is not None
        decode_seconds = self._end_time - self._first_token_time
        has_logprobs = self.request.logprobs is not None
        return Completion(
            text="".join(self._pieces),
            tokens=self.ids[len(self.request.prompt) :],
            stop_reason=self._stop_reason,
            seconds_to_first_token=self._first_token_time - self._start_time,
            tokens_per_second=(self.drawn - 1) / decode_seconds if self.drawn > 1 else None,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            logprobs=self._logprobs[: self._count_released_logprobs()] if has_logprobs else None,
            tool_calls=self._call_finder.calls if self._call_finder else [],
        )

    def _adjusted(self, logits: Tensor) -> Tensor:
        values = logits.cpu().numpy().copy()
        if self._penalizer:
            self._penalizer.apply(values)
        if self._grammar:
            self._grammar.apply(values, self._stop_ids)
        return torch.from_numpy(values)

    def _append(self, token: int) -> None:
        self.ids.append(token)
        if self._penalizer:
            self._penalizer.observe(token)
        if self._grammar:
            self._grammar.observe(token)
        self._write(self._stream.push(token))

    def _write(self, piece: str) -> None:
        self._decoded_length += len(piece)
        if self._stop_finder:
            piece = self._stop_finder.push(piece)
        if self._call_finder:
            piece = self._call_finder.push(piece)
        self._pieces.append(piece)

    def _count_released_logprobs(self) -> int:
        """A token that may be a part of a stop string is held back, as its text is."""
        finder = self._stop_finder
        if finder is None or (self.is_over and not finder.has_found):
            return len(self._logprobs)
        return bisect_right(self._logprob_ends, self._decoded_length - len(finder.held))
