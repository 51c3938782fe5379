"""Scoring and timing models, one at a time, against an original that stays in memory."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from qtool.api.loading import ModelLoader
from qtool.api.texts import Windows, score_texts
from qtool.errors import QtoolError
from qtool.evaluate.comparison import Row
from qtool.system.output import size_on_disk
from qtool.system.progress import Progress

if TYPE_CHECKING:
    from qtool.runtime.runners.base import Runner

log = logging.getLogger(__name__)

# A model is timed on a prompt of this many tokens, and on this many single tokens after it.
_PROMPT_TOKENS = 128
_NEW_TOKENS = 32
_TIMED_RUNS = 3


class Judge:
    def __init__(
        self, original: ModelLoader, texts: Mapping[str, Windows], *, most_tokens: int, progress: Progress
    ) -> None:
        """This loads the original. `most_tokens` is the length of the shortest of the models' caches."""
        from qtool.runtime.loading import CheckpointModel

        self._original = original
        self._texts = texts
        self._progress = progress
        self._new_tokens = min(_NEW_TOKENS, most_tokens // 2)
        self._prompt_tokens = min(_PROMPT_TOKENS, most_tokens - self._new_tokens)
        longest = max(len(ids) for windows in texts.values() for ids in windows)
        self._length = max(longest, self._prompt_tokens + self._new_tokens)
        self._reference, _ = original.load(self._length)
        assert isinstance(original.opened, CheckpointModel)
        self._pretrained = original.opened.pretrained

    def measured(self, row: Row, loader: ModelLoader) -> Row:
        """Return a row that has a size, with its model's figures or else the reason that it has none."""
        log.info("Measuring %s.", row.name)
        try:
            loader.check_stored_float16()
            runner, _ = loader.load(self._length)
            return self._with_figures(row, runner)
        except QtoolError as error:
            return replace(row, error=str(error))

    def measured_original(self) -> Row:
        """Its size is that of the weights that were read, since its folder may hold other copies."""
        size = sum(map(size_on_disk, self._pretrained.checkpoint.files()))
        row = Row(name=self._original.name, path=self._original.source.path, size_bytes=size)
        return self._with_figures(row, self._reference)

    def _with_figures(self, row: Row, runner: "Runner") -> Row:
        from qtool.evaluate.scores import kl_standard_error, summarize
        from qtool.evaluate.timing import median_rates

        assert row.size_bytes is not None
        by_text = score_texts(self._texts, runner, self._reference, progress=self._progress)
        windows = list(chain.from_iterable(by_text.values()))
        scores = summarize(windows, compared=True)
        rates = median_rates(runner, self._prompt_tokens, self._new_tokens, repeats=_TIMED_RUNS)
        return replace(
            row,
            bits_per_weight=8 * row.size_bytes / self._pretrained.parameters(),
            kl=scores.kl,
            kl_standard_error=kl_standard_error(windows),
            top1_agreement=scores.top1_agreement,
            perplexity=scores.perplexity,
            prefill_tokens_per_second=rates.prefill,
            decode_tokens_per_second=rates.decode,
            kernels=runner.kernels,
        )
