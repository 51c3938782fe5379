"""bench."""

from statistics import median
from typing import Annotated, Any

from typer import Option

from qtool.api.model_request import ModelRequest
from qtool.cli import options as o
from qtool.cli.console import console, table
from qtool.errors import InputError
from qtool.system.output import human_size
from qtool.system.progress import counted


def bench(
    model: o.Model = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens to prefill.")] = 512,
    new_tokens: Annotated[int, Option(min=1, help="Tokens to decode after them.")] = 128,
    repeats: Annotated[int, Option(min=1, help="Timed runs, after one to warm up.")] = 5,
    **options: Any,
) -> None:
    """Measure prefill and decode speed, and peak memory."""
    request = ModelRequest(model, **options)

    import torch

    from qtool.evaluate.timing import measure, peak_memory

    if (length := prompt_tokens + new_tokens) > request.context():
        raise InputError(
            f"The benchmark needs {length} tokens, and the model holds {request.context()}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    runner, _ = request.load(length)
    rounds = counted(console.progress, "Timing", range(repeats + 1))
    runs = [measure(runner, prompt_tokens, new_tokens) for _ in rounds]
    rates = {"prefill": [run.prefill for run in runs[1:]], "decode": [run.decode for run in runs[1:]]}
    fields = {
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        **{f"{name}_tokens_per_second": median(values) for name, values in rates.items()},
        "runs": rates,
        "peak_memory_bytes": (peak := peak_memory()),
        "threads": torch.get_num_threads(),
        "kernels": runner.kernels,
    }
    rows = [
        (name, f"{median(v):.1f} tokens/s (from {min(v):.1f} to {max(v):.1f})") for name, v in rates.items()
    ]
    rows += [
        ("peak memory", human_size(peak)),
        ("threads", str(fields["threads"])),
        ("kernels", ", ".join(runner.kernels)),
    ]
    console.result(fields, table(rows))
