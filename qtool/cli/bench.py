"""bench."""

from statistics import median
from typing import Annotated

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console, table
from qtool.cli.request import Request, one_model
from qtool.errors import InputError
from qtool.output import human_size


def bench(
    model: o.Model = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Tokens to prefill.")] = 512,
    new_tokens: Annotated[int, Option(min=1, help="Tokens to decode after them.")] = 128,
    repeats: Annotated[int, Option(min=1, help="Timed runs, after one to warm up.")] = 5,
    quant: o.Quant = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    threads: o.Threads = None,
    revision: o.Revision = None,
    token: o.Token = None,
    checkpoint_path: o.CheckpointPath = None,
    artifact_path: o.ArtifactPath = None,
    params_path: o.ParamsPath = None,
    adapter: o.Adapter = None,
    tensor_parallel: o.TensorParallel = None,
) -> None:
    """Measure prefill and decode speed, and peak memory."""
    import torch

    from qtool.runtime.timing import measure, peak_memory

    request = Request(
        one_model(model, checkpoint_path, artifact_path),
        revision,
        token,
        None,
        quant,
        dtype,
        device,
        threads,
        params_path,
        adapter,
        tensor_parallel,
    )
    opened = request.open()
    if (length := prompt_tokens + new_tokens) > opened.max_seq_length:
        raise InputError(
            f"The benchmark needs {length} tokens, and the model holds {opened.max_seq_length}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    with request.quantized(opened) as final:
        runner = final.load(length)
    runs = []
    for done in range(repeats + 1):
        runs.append(measure(runner, prompt_tokens, new_tokens))
        console.progress("Timing", done + 1, repeats + 1)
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
