"""The command `bench`."""

from statistics import median
from typing import Annotated, Unpack

from typer import Option

from qtool.api.loading import ModelLoader
from qtool.api.model_request import ModelRequest
from qtool.api.options import LoadOptions
from qtool.cli.console import console, table
from qtool.cli.options import ModelArgument
from qtool.errors import InputError
from qtool.system.output import human_size
from qtool.system.progress import counted


def bench(
    model: ModelArgument = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens to prefill.")] = 512,
    new_tokens: Annotated[int, Option(min=1, help="Tokens to decode after them.")] = 128,
    repeats: Annotated[int, Option(min=1, help="Timed runs, after one to warm up.")] = 5,
    **options: Unpack[LoadOptions],
) -> None:
    """Measure prefill and decode speed, and peak memory.

    Examples:
      qtool bench smollm2-135m --quant int4
      qtool bench model.so --prompt-tokens 128 --threads 4
    """
    loader = ModelLoader(ModelRequest.of(model, options))

    import torch

    from qtool.evaluate.timing import measure, peak_memory

    length = prompt_tokens + new_tokens
    if length > loader.cache_length():
        raise InputError(
            f"The benchmark needs {length} tokens, and the model holds {loader.cache_length()}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    runner, _ = loader.load(length)
    rounds = counted(console.progress, "Timing", range(repeats + 1))
    _warm_up, *runs = [measure(runner, prompt_tokens, new_tokens) for _ in rounds]
    rates = {"prefill": [run.prefill for run in runs], "decode": [run.decode for run in runs]}
    peak = peak_memory()
    threads = torch.get_num_threads()
    fields = {
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "prefill_tokens_per_second": median(rates["prefill"]),
        "decode_tokens_per_second": median(rates["decode"]),
        "runs": rates,
        "peak_memory_bytes": peak,
        "threads": threads,
        "kernels": runner.kernels,
    }
    rows = [
        ("prefill", _describe_rates(rates["prefill"])),
        ("decode", _describe_rates(rates["decode"])),
        ("peak memory", human_size(peak)),
        ("threads", str(threads)),
        ("kernels", ", ".join(runner.kernels)),
    ]
    console.result(fields, table(rows))


def _describe_rates(rates: list[float]) -> str:
    return f"{median(rates):.1f} tokens/s (from {min(rates):.1f} to {max(rates):.1f})"
