"""chat."""

import sys
from typing import TYPE_CHECKING, Any

from qtool import api
from qtool.api.generating import CUT_SHORT, opening
from qtool.cli import options as o
from qtool.cli.chat_input import BYE, CLEAR, read_turns
from qtool.cli.console import console
from qtool.cli.generate import report
from qtool.errors import InputError

if TYPE_CHECKING:
    from qtool.runtime.conversation import Conversation
    from qtool.runtime.generation import Completion, Generator


def _warn(message: str) -> None:
    """The console says a warning once, but these are each about their own turn."""
    if message in console.warnings:
        console.note(f"Warning: {message}")
    else:
        console.warn(message)


def _answer(
    conversation: "Conversation", generator: "Generator", question: str, max_new_tokens: int
) -> "Completion":
    remembered = len(conversation.turns)
    ids = conversation.prompt(question)
    if len(conversation.turns) < remembered:
        _warn("The conversation outgrew the model's cache, so its oldest turns are forgotten.")
    answer = generator.complete(ids, max_new_tokens, console.stream, continues=False)
    console.stream("\n")
    if answer.stop_reason in CUT_SHORT:
        _warn(CUT_SHORT[answer.stop_reason])
    conversation.add(question, answer.text)
    return answer


def chat(model: o.Model = None, max_new_tokens: o.MaxNewTokens = 512, **options: Any) -> None:
    """Talk with a model, one line of stdin for each turn."""
    if options["quant"] == "-":
        raise InputError("chat reads its turns from stdin. Give --quant inline or as a file.")

    from qtool.runtime.conversation import Conversation, TooLongError
    from qtool.runtime.generation import Generator
    from qtool.runtime.sampling import Sampling

    system = opening(options.pop("system"))
    settings = Sampling.of(*map(options.pop, ("temperature", "top_k", "top_p", "seed")))
    loaded = api.load(model, trial=[*system, {"role": "user", "content": "Hello"}], **options)
    generator = Generator(loaded.runner, loaded.tokenizer, settings, chat=True)
    conversation = Conversation(
        loaded.tokenizer, opening=system, max_seq_length=loaded.max_seq_length, max_new_tokens=max_new_tokens
    )
    transcript = []
    for text in read_turns(conversation.longest_question):
        # A line that was cut must not come to fit by losing its spaces.
        question = text if len(text) > conversation.longest_question else text.strip()
        if not question:
            continue
        if question == BYE:
            break
        if question == CLEAR:
            conversation.turns.clear()
            continue
        try:
            answer = _answer(conversation, generator, question, max_new_tokens)
        except TooLongError as error:
            _warn(f"The turn that begins {question[:30]!r} is too long, and was left out. {error}")
        except (InputError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            console.note(f"\n{error} That turn is forgotten.".replace("\n ", "\n"))
        else:
            turn = {"user": question, "assistant": answer.text, "stop_reason": answer.stop_reason}
            transcript.append({**turn, **report([answer], loaded.kernels)})
    console.result({"turns": transcript})
