"""Runner: tokens and positions to logits. One generation loop and one evaluator serve all of them."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from functools import cached_property

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.models.decoder import Decoder
from qtool.models.pretrained import check_ids
from qtool.models.rope import long_rope_after

PREFILL_CHUNK = 512  # tokens a call, which bounds the activations' memory
LOGITS_CHUNK = 128


class Runner(ABC):
    vocab_size: int
    max_seq_length: int
    kernels: list[str]  # those really in use
    device = torch.device("cpu")
    long_rope_after: int | None = None  # A longer sequence takes LongRoPE's long factors.
    long_rope = False  # Whether the cache was filled with them.

    @abstractmethod
    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        """int64 [1, S] and [S] -> float32 logits of the last position, [1, vocabulary]."""

    def use_long_rope(self, long: bool) -> None:
        """Make later calls of `forward` take LongRoPE's long factors, or its short ones."""
        self.long_rope = long

    def _begin(self, ids: Sequence[int], start: int) -> None:
        """Check the ids, and make the cache ready for a sequence that ends with them.

        LongRoPE turns every position by the factors of the whole sequence's length. So where those change,
        the tokens before `start` are run again, as in transformers.
        """
        if not ids or start + len(ids) > self.max_seq_length:
            raise InputError(
                f"This model runs 1 to {self.max_seq_length} tokens, and was given {start + len(ids)}. "
                "Shorten the text, or raise --max-seq-length (an artifact's is set when it is exported)."
            )
        check_ids(ids, self.vocab_size)
        long = self.long_rope_after is not None and start + len(ids) > self.long_rope_after
        if long == self.long_rope:
            return
        earlier = self._held[:start]
        if len(earlier) < start:
            raise ValueError(f"the cache holds {len(earlier)} tokens, so it cannot go on from {start}")
        self._held.clear()
        self.use_long_rope(long)
        for call in self._calls(earlier, 0, PREFILL_CHUNK):
            self.forward(*call)

    def _calls(self, ids: Sequence[int], start: int, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        del self._held[start:]
        if len(ids) == 1 and self.device.type == "cpu":
            numbers, call = self._single
            numbers[0], numbers[1] = ids[0], start
            yield call
        else:
            for at in range(0, len(ids), size):
                tokens = torch.tensor([ids[at : at + size]], device=self.device)
                yield tokens, torch.arange(start + at, start + at + tokens.shape[1], device=self.device)
        if len(self._held) == start:
            self._held.extend(ids)

    @cached_property
    def _held(self) -> list[int]:
        """The first tokens of the cache, as far as they are known."""
        return []

    def shared(self, ids: Sequence[int]) -> int:
        """How many of the first ids the cache holds already."""
        if self._held == ids:  # This is so at every step of decoding, and it is quick to see.
            return len(ids)
        pairs = enumerate(zip(self._held, ids, strict=False))
        return next((at for at, (held, given) in pairs if held != given), min(len(self._held), len(ids)))

    @cached_property
    def _single(self) -> tuple[MutableSequence[int], tuple[Tensor, Tensor]]:
        """One token's tensors, used again: making them is slow once the weights have emptied the caches."""
        numbers = array("q", [0, 0])
        both = torch.frombuffer(numbers, dtype=torch.int64)
        return numbers, (both[None, :1], both[1:])

    def advance(self, ids: Sequence[int], start: int) -> Tensor:
        """Run `ids` from position `start`, forgetting all later ones. Returns the next token's logits."""
        self._begin(ids, start)
        for call in self._calls(ids, start, PREFILL_CHUNK):
            logits = self.forward(*call)
        return logits[0]

    def feed(self, ids: Sequence[int], start: int) -> Tensor:
        """`advance`, with the logits brought to the CPU."""
        return self.advance(ids, start).cpu()

    @torch.inference_mode()
    def every_logit(self, ids: Sequence[int], start: int = 0) -> Iterator[Tensor]:
        """The logits after each of `ids`, run from position `start`, LOGITS_CHUNK rows at a time."""
        self._begin(ids, start)
        for at in range(0, len(ids), LOGITS_CHUNK):
            calls = self._calls(ids[at : at + LOGITS_CHUNK], start + at, 1)
            yield torch.cat([self.forward(*call) for call in calls]).cpu()


class EagerRunner(Runner):
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.vocab_size, self.max_seq_length = decoder.config.vocab_size, decoder.capacity
        self.kernels, self.device = sorted(decoder.backend.used), decoder.backend.device
        self.long_rope_after = long_rope_after(decoder.config, decoder.capacity)

    def use_long_rope(self, long: bool) -> None:
        self.decoder.use_long_rope(long)
        super().use_long_rope(long)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        with torch.inference_mode():
            return self.decoder(tokens, input_pos)

    @torch.inference_mode()
    def every_logit(self, ids: Sequence[int], start: int = 0) -> Iterator[Tensor]:
        self._begin(ids, start)
        for call in self._calls(ids, start, PREFILL_CHUNK):
            for hidden in self.decoder.hidden(*call).split(LOGITS_CHUNK):
                yield self.decoder.logits(hidden).cpu()
