"""chat."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from qtool import api
from qtool.api.generating import CUT_SHORT, opening
from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.generate import report
from qtool.errors import InputError
from qtool.text import stream_lines
from qtool.tokenizers import Tokenizer

Messages = list[dict[str, str]]


def _lines() -> Iterator[str]:
    if console.json or not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from stream_lines(sys.stdin.buffer, "stdin")
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() its line editing)
    console.note("/clear starts a new conversation. /bye or Ctrl-D ends. Ctrl-C stops an answer.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _fit(tokenizer: Tokenizer, head: Messages, turns: Messages, room: int) -> list[int]:
    """The conversation's ids, after dropping its oldest exchanges until they fit."""
    while len(ids := tokenizer.encode_chat(head + turns)) > room and len(turns) > 1:
        del turns[:2]
        console.warn("The conversation outgrew the model's cache, so its oldest turns are forgotten.")
    return ids


def chat(model: o.Model = None, max_new_tokens: o.MaxNewTokens = 512, **options: Any) -> None:
    """Talk with a model, one line of stdin for each turn."""
    if options["quant"] == "-":
        raise InputError("chat reads its turns from stdin. Give --quant inline or as a file.")

    from qtool.runtime.generation import Generator
    from qtool.runtime.sampling import Sampling

    head = opening(options.pop("system"))
    settings = Sampling.of(*map(options.pop, ("temperature", "top_k", "top_p", "seed")))
    loaded = api.load(model, trial=[*head, {"role": "user", "content": "Hello"}], **options)
    runner, tokenizer = loaded.runner, loaded.tokenizer
    generator = Generator(runner, tokenizer, settings)
    room = runner.max_seq_length - min(max_new_tokens, runner.max_seq_length // 4)
    turns: Messages = []
    transcript = []
    for line in filter(None, map(str.strip, _lines())):
        if line == "/bye":
            break
        if line == "/clear":
            turns = []
            continue
        asked = [*turns, {"role": "user", "content": line}]
        try:
            ids = _fit(tokenizer, head, asked, room)
            answer = generator.complete(ids, max_new_tokens, console.stream, continues=False)
        except (InputError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            console.note(f"\n{error} That turn is forgotten.".replace("\n ", "\n"))
            continue
        console.stream("\n")
        if answer.stop_reason == "max_seq_length":
            console.warn(CUT_SHORT)
        turns = [*asked, {"role": "assistant", "content": answer.text}]
        transcript.append({"user": line, "assistant": answer.text, **report([answer], runner.kernels)})
    console.result({"turns": transcript})
