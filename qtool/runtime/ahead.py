"""Decoding a token ahead, so that a GPU never waits for the host.

A graph ends by drawing each answer's next token, and leaves those as its own next inputs. So the step after
it is queued before the host has read them, and runs while the host turns them into text.

Between two calls, the cache has therefore run each answer's last token, and a draw of the next is under way.
That draw depends on nothing that happens later, so it is always taken, and no state has to go back for it.
An answer that stops or is cancelled wastes one step, and leaves its last token in its slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qtool.kernels.gpu.sampling_ops import Draw, can_rank
from qtool.models.step import Span, Step
from qtool.runtime.answer import Answer
from qtool.runtime.replay.graph import StepGraph
from qtool.runtime.replay.transfers import Download
from qtool.runtime.runners.cuda_graph import GraphRunner

_HOST = torch.device("cpu")
_UNKNOWN_IDS = (0,)


@dataclass(frozen=True, kw_only=True)
class _QueuedStep:
    answers: list[Answer]
    step: Step
    graph: StepGraph
    replay_number: int
    tokens: Download


class DecodingAhead:
    def __init__(self, runner: GraphRunner) -> None:
        self._runner = runner
        self._can_rank = can_rank(runner.decoder.backend.activation_dtype)
        self._queued: _QueuedStep | None = None

    def step(self, running: list[Answer], *, may_queue: bool) -> list[Answer]:
        """Give some running answers their next tokens, and return those. With none, the caller must run.

        A step is queued only if it can serve all that are running. Otherwise this takes what is under way.
        """
        current = self._queued
        self._queued = None
        if current is None or not any(answer in running for answer in current.answers):
            current = self._start(running) if may_queue else None
        if current is None:
            return []
        following = self._follow(current) if may_queue and current.answers == running else None

        self._runner.wait(current.tokens.fence)
        tokens = current.tokens.values.tolist()
        if following:
            for span, token in zip(following.step.spans, tokens, strict=False):
                span.ids = [max(token, 0)]  # Where the logits were not finite, the graph has run token 0.
            self._runner.cache.commit(following.step)
        changed = []
        for answer, token in zip(current.answers, tokens, strict=False):
            if answer in running:
                answer.take_drawn(token)
                changed.append(answer)
        self._queued = following
        return changed

    def _start(self, answers: list[Answer]) -> _QueuedStep | None:
        """Queue the step that runs each answer's last token, if that is all that its slot lacks."""
        draws = self._plan_draws(answers, ahead=0)
        if draws is None:
            return None
        runner = self._runner
        spans = []
        for answer in answers:
            last = len(answer.ids) - 1
            if runner.rewind(answer.ids, answer.slot, reusable=last, is_prompt=False) < last:
                return None
            long_rope = runner.cache.slots[answer.slot].long_rope
            spans.append(Span(answer.slot, start=last, ids=answer.ids[last:], long_rope=long_rope))
        graph = runner.graphs.find(spans)
        if graph is None:
            return None
        queued = self._queue(answers, graph, spans=spans, draws=draws, follows=False)
        runner.cache.commit(queued.step)
        return queued

    def _follow(self, current: _QueuedStep) -> _QueuedStep | None:
        """Queue the step that runs the tokens which `current` draws, unless something else came between."""
        if current.graph.replays != current.replay_number:
            return None
        cache = self._runner.cache
        spans = []
        for answer in current.answers:
            slot = cache.slots[answer.slot]
            length = len(answer.ids) + 1
            if length > answer.last_length or cache.needs_long_rope(length) != slot.long_rope:
                return None
            if slot.is_midway or slot.tokens != answer.ids:
                return None
            spans.append(Span(answer.slot, start=length - 1, ids=_UNKNOWN_IDS, long_rope=slot.long_rope))
        draws = self._plan_draws(current.answers, ahead=1)
        assert draws is not None
        return self._queue(current.answers, current.graph, spans=spans, draws=draws, follows=True)

    def _plan_draws(self, answers: Sequence[Answer], *, ahead: int) -> list[Draw] | None:
        draws = []
        for answer in answers:
            draw = answer.planned_draw(ahead) if answer.drawn else None
            if draw is None or (draw.is_ranked and not self._can_rank):
                return None
            draws.append(draw)
        return draws

    def _queue(
        self, answers: list[Answer], graph: StepGraph, *, spans: list[Span], draws: list[Draw], follows: bool
    ) -> _QueuedStep:
        step = Step.of(spans, _HOST)  # Making its tensors on the GPU would wait for the step ahead of it.
        self._runner.replay(graph, step, draws, follows=follows)
        assert graph.program.drawn is not None
        return _QueuedStep(
            answers=list(answers),
            step=step,
            graph=graph,
            replay_number=graph.replays,
            tokens=Download(graph.program.drawn),
        )
