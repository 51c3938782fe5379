"""What each model writes, greedily, after the same prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from qtool.errors import InputError
from qtool.evaluate.scores import spread
from qtool.runtime.generation import Generator, check_prompt
from qtool.runtime.runners.base import Runner
from qtool.runtime.sampling import Sampling
from qtool.system.progress import Progress, counted
from qtool.tokenizers import Tokenizer

_NEW_TOKENS = 64
_START = 24  # the tokens of a window that serve as a prompt


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    chat: bool


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    texts: list[str]  # one for each model

    @property
    def shared(self) -> int:
        """The characters before the models part."""
        return len(commonprefix(self.texts))  # noqa: RUF071


def choose_prompts(
    asked: Sequence[str], windows: list[list[int]], tokenizer: Tokenizer, most: int
) -> list[Prompt]:
    """Those asked for, in the chat template if there is one; else the starts of three windows."""
    chat = tokenizer.has_chat_template
    prompts = [
        Prompt(
            text,
            tokenizer.encode_chat([{"role": "user", "content": text}]) if chat else tokenizer.encode(text),
            chat,
        )
        for text in asked
    ]
    for prompt in prompts:
        if len(prompt.ids) > most:
            raise InputError(
                f"A --prompt has {len(prompt.ids)} tokens, and the windows hold {most}. "
                "Shorten it, or raise --seq-length."
            )
        check_prompt(prompt.ids, most)
    starts = [ids[: min(_START, max(most // 2, 1))] for ids in spread(windows, 3)]
    return prompts or [Prompt(tokenizer.decode(ids), ids, False) for ids in starts]


def sample(
    prompts: Sequence[Prompt], runners: Sequence[Runner], tokenizer: Tokenizer, progress: Progress
) -> list[Sample]:
    generators, most = (
        [Generator(r, tokenizer, Sampling()) for r in runners],
        min(r.max_seq_length for r in runners),
    )

    def answers(prompt: Prompt) -> list[str]:
        count = min(_NEW_TOKENS, most - len(prompt.ids) + 1)
        return [each.complete(prompt.ids, count, continues=not prompt.chat).text for each in generators]

    return [Sample(prompt, answers(prompt)) for prompt in counted(progress, "Sampling", prompts)]
