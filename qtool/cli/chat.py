"""chat."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.generate import context, finish, opening, report, sampling
from qtool.cli.request import Request, one_model
from qtool.errors import InputError
from qtool.text import decode_text
from qtool.tokenizers import Tokenizer

_DEFAULT_CONTEXT = 8192

Messages = list[dict[str, str]]


def _lines() -> Iterator[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (decode_text(line, "stdin") for line in sys.stdin.buffer)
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


def chat(
    model: o.Model = None,
    system: o.System = None,
    max_new_tokens: o.MaxNewTokens = 512,
    temperature: o.Temperature = None,
    top_k: o.TopK = None,
    top_p: o.TopP = None,
    seed: o.Seed = None,
    max_seq_length: o.Context = None,
    quant: o.Quant = None,
    calibration: o.Calibration = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    threads: o.Threads = None,
    revision: o.Revision = None,
    token: o.Token = None,
    tokenizer_path: o.TokenizerPath = None,
    checkpoint_path: o.CheckpointPath = None,
    artifact_path: o.ArtifactPath = None,
    params_path: o.ParamsPath = None,
    adapter: o.Adapter = None,
    tensor_parallel: o.TensorParallel = None,
) -> None:
    """Talk with a model, one line of stdin for each turn."""
    if quant == "-":
        raise InputError("chat reads its turns from stdin. Give --quant inline or as a file.")
    model = one_model(model, checkpoint_path, artifact_path)
    request = Request(
        model,
        revision,
        token,
        tokenizer_path,
        quant,
        dtype,
        device,
        threads,
        params_path,
        adapter,
        tensor_parallel,
    )
    settings = sampling(temperature, top_k, top_p, seed)

    from qtool.runtime.generation import Generator, check_prompt

    opened = request.open()
    tokenizer, head = opened.tokenizer, opening(system)
    tokenizer.encode_chat(
        [*head, {"role": "user", "content": "Hello"}]
    )  # a bad template fails before the load
    with request.quantized(opened, calibration or ()) as final:
        runner = final.load(context(opened, max_seq_length, _DEFAULT_CONTEXT))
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
            check_prompt(ids, runner.max_seq_length)
            answer = generator.complete(ids, max_new_tokens, console.stream, continues=False)
        except (InputError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            console.note(f"\n{error} That turn is forgotten.".replace("\n ", "\n"))
            continue
        finish(answer)
        turns = [*asked, {"role": "assistant", "content": answer.text}]
        transcript.append({"user": line, "assistant": answer.text, **report([answer], runner)})
    console.result({"turns": transcript})
