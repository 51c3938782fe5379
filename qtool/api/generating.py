"""generate."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

from qtool.api.model import Model, request_for, taking_turns
from qtool.api.options import Name, RunOptions, check_counts
from qtool.errors import InputError
from qtool.system.progress import warnings_logged

if TYPE_CHECKING:
    from qtool.runtime.generation import Completion

log = logging.getLogger(__name__)

CUT_SHORT = {
    "max_new_tokens": "The text was cut short by --max-new-tokens. Raise that for more of it.",
    "max_seq_length": "The text was cut short, because it reached the maximum sequence length.",
}


@dataclass(frozen=True)
class Generation:
    prompt_tokens: int
    samples: list["Completion"]
    kernels: list[str]
    warnings: list[str]

    @property
    def text(self) -> str:
        """The first sample's."""
        return self.samples[0].text


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def generate(
    model: Model | Name | None,
    prompt: str | Sequence[Mapping[str, str]],
    *,
    chat: bool = False,
    system: str | None = None,
    max_new_tokens: int = 200,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    num_samples: int = 1,
    on_text: Callable[[str], object] = lambda text: None,
    on_sample: Callable[["Completion"], object] = lambda completion: None,
    **options: Unpack[RunOptions],
) -> Generation:
    """Continue a text, or answer a list of messages. With `chat`, a text is one message from the user.

    `on_text` gets the text as it comes, and `on_sample` each sample as it ends.
    """
    check_counts(max_new_tokens=max_new_tokens, num_samples=num_samples)
    chat = chat or not isinstance(prompt, str)
    if system is not None and not chat:
        raise InputError("--system needs the chat template. Add --chat.")
    request = request_for(model, options)

    from qtool.runtime.generation import Generator, check_prompt
    from qtool.runtime.sampling import Sampling

    settings = Sampling.of(temperature, top_k, top_p, seed, num_samples)
    with taking_turns(model), warnings_logged() as warnings:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tokenizer = request.tokenizer
        ids = tokenizer.encode_chat([*opening(system), *turns]) if chat else tokenizer.encode(str(prompt))
        check_prompt(ids, length := request.context(len(ids) + max_new_tokens))
        runner, _ = request.load(length)
        generator = Generator(runner, tokenizer, settings, chat=chat)
        samples = []
        for index in range(num_samples):
            if num_samples > 1:
                log.info("Sample %d of %d:", index + 1, num_samples)
            samples.append(sample := generator.complete(ids, max_new_tokens, on_text, continues=not chat))
            on_sample(sample)
            if sample.stop_reason == "max_seq_length":
                log.warning(CUT_SHORT[sample.stop_reason])
            elif sample.stop_reason == "max_new_tokens":  # The caller set that limit, so it is only a notice.
                log.info(CUT_SHORT[sample.stop_reason])
    return Generation(len(ids), samples, generator.runner.kernels, warnings)
