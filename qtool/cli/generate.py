"""generate."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console
from qtool.cli.request import Request, one_model
from qtool.errors import InputError
from qtool.output import human_size
from qtool.text import decode_text

if TYPE_CHECKING:
    from qtool.runtime.generation import Completion
    from qtool.runtime.loading import Model
    from qtool.runtime.runner import Runner
    from qtool.runtime.sampling import Sampling


def sampling(
    temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None, samples: int = 1
) -> "Sampling":
    from qtool.runtime.sampling import Sampling

    if temperature is None:
        temperature = 0.0 if (top_k, top_p, seed, samples) == (None, None, None, 1) else 0.8
    return Sampling(temperature, top_k or 0, 1.0 if top_p is None else top_p, seed)


def context(model: "Model", asked: int | None, default: int) -> int:
    if asked and asked > model.max_seq_length:
        raise InputError(
            f"--max-seq-length is {asked}, but this model holds {model.max_seq_length} tokens. Lower it."
        )
    return asked or min(default, model.max_seq_length)


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def finish(completion: "Completion") -> None:
    console.stream("\n")
    if completion.stop_reason == "max_seq_length":
        console.warn("The text was cut short, because it reached the maximum sequence length.")


def report(completions: Sequence["Completion"], runner: "Runner") -> dict[str, object]:
    """Say the last line, and return it as data."""
    from qtool.runtime.timing import peak_memory

    rates = [each.tokens_per_second for each in completions if each.tokens_per_second]
    rate = sum(rates) / len(rates) if rates else None
    speed = f"{rate:.1f}" if rate else "n/a"
    first, peak = completions[0].seconds_to_first_token, peak_memory()
    console.note(
        f"{sum(len(each.tokens) for each in completions)} tokens, {speed} tokens/s, "
        f"first token in {first:.2f} s, peak memory {human_size(peak)} ({', '.join(runner.kernels)})"
    )
    return {
        "tokens_per_second": rate,
        "seconds_to_first_token": first,
        "peak_memory_bytes": peak,
        "kernels": runner.kernels,
    }


def generate(
    prompt: Annotated[str, Option(help="The text to continue or answer; - reads stdin.")],
    model: o.Model = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    system: o.System = None,
    max_new_tokens: o.MaxNewTokens = 200,
    temperature: o.Temperature = None,
    top_k: o.TopK = None,
    top_p: o.TopP = None,
    seed: o.Seed = None,
    num_samples: Annotated[int, Option(min=1, help="How many completions to generate.")] = 1,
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
    """Generate text from a checkpoint or an artifact."""
    if prompt == quant == "-":
        raise InputError("--prompt and --quant cannot both read stdin. Give one of them inline.")
    if system is not None and not chat:
        raise InputError("--system needs the chat template. Add --chat.")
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
    settings = sampling(temperature, top_k, top_p, seed, num_samples)
    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "stdin").removesuffix("\n")

    from qtool.runtime.generation import Generator, check_prompt

    opened = request.open()
    tokenizer = opened.tokenizer
    messages = [*opening(system), {"role": "user", "content": prompt}]
    ids = tokenizer.encode_chat(messages) if chat else tokenizer.encode(prompt)
    length = context(opened, max_seq_length, len(ids) + max_new_tokens)
    check_prompt(ids, length)
    with request.quantized(opened, calibration or ()) as final:
        runner = final.load(length)
    generator = Generator(runner, tokenizer, settings)
    completions = []
    for index in range(num_samples):
        if num_samples > 1:
            console.note(f"Sample {index + 1} of {num_samples}:")
        completions.append(generator.complete(ids, max_new_tokens, console.stream, continues=not chat))
        finish(completions[-1])
    samples = [asdict(each) for each in completions]
    console.result({"prompt_tokens": len(ids), "samples": samples, **report(completions, runner)})
