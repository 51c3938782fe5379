"""generate."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qtool import api
from qtool.cli import options as o
from qtool.cli.console import console
from qtool.errors import InputError
from qtool.system.output import human_size
from qtool.system.text import decode_text, read_stream

if TYPE_CHECKING:
    from qtool.runtime.generation import Completion


def report(completions: Sequence["Completion"], kernels: list[str]) -> dict[str, object]:
    """Say the last line, and return it as data."""
    from qtool.evaluate.timing import peak_memory

    rates = [each.tokens_per_second for each in completions if each.tokens_per_second]
    rate = sum(rates) / len(rates) if rates else None
    speed = f"{rate:.1f}" if rate else "n/a"
    first, peak = completions[0].seconds_to_first_token, peak_memory()
    console.note(
        f"{sum(len(each.tokens) for each in completions)} tokens, {speed} tokens/s, "
        f"first token in {first:.2f} s, peak memory {human_size(peak)} ({', '.join(kernels)})"
    )
    return {
        "tokens_per_second": rate,
        "seconds_to_first_token": first,
        "peak_memory_bytes": peak,
        "kernels": kernels,
    }


def generate(
    prompt: Annotated[str, Option(help="The text to continue or answer; - reads stdin.")],
    model: o.Model = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    max_new_tokens: o.MaxNewTokens = 200,
    num_samples: Annotated[int, Option(min=1, help="How many completions to generate.")] = 1,
    **options: Any,
) -> None:
    """Generate text from a checkpoint or an artifact."""
    if prompt == options["quant"] == "-":
        raise InputError("--prompt and --quant cannot both read stdin. Give one of them inline.")
    if prompt == "-":
        prompt = decode_text(read_stream(sys.stdin.buffer, "The prompt on stdin"), "stdin").removesuffix("\n")
    options |= {"on_text": console.stream, "on_sample": lambda sample: console.stream("\n")}
    result = api.generate(
        model, prompt, chat=chat, max_new_tokens=max_new_tokens, num_samples=num_samples, **options
    )
    fields = {"prompt_tokens": result.prompt_tokens, "samples": list(map(asdict, result.samples))}
    console.result({**fields, **report(result.samples, result.kernels)})
