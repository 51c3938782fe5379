"""eval."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from qtool.cli import options as o
from qtool.cli.console import console, table
from qtool.cli.request import Request, one_model
from qtool.errors import InputError

_DEFAULT_LENGTH = 512


def eval_(
    text: Annotated[Path, Option(help="A text or JSONL file to score.")],
    model: o.Model = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="Also give KL from this model.")] = None,
    seq_length: Annotated[int | None, Option(min=2, help="Tokens in a window. Default: 512.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Score this many windows, spread over the text.")] = None,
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
) -> None:
    """Measure perplexity, and with a reference, KL divergence and top-1 agreement."""
    from qtool.documents import encode, read_documents
    from qtool.runtime import evaluation

    model = one_model(model, checkpoint_path, artifact_path)
    request = Request(model, revision, token, tokenizer_path, quant, dtype, device, threads)
    documents = list(read_documents(text.expanduser()))
    opened = request.open()
    other = None if reference is None else Request(reference, token=token, device=request.device).open()
    tokenizer = opened.tokenizer
    if other:
        evaluation.check_comparable(tokenizer, other.tokenizer)
    most = min(each.max_seq_length for each in (opened, other) if each)
    if seq_length and seq_length > most:
        raise InputError(f"--seq-length is {seq_length}, but the model holds {most} tokens. Lower it.")
    length = seq_length or max(2, min(_DEFAULT_LENGTH, most))
    sequences = evaluation.windows(
        (encode(each, tokenizer) for each in documents), tokenizer.prefix, length, limit
    )
    if not sequences:
        raise InputError(f"{text} holds too little text to predict any token. Give a longer one.")
    with request.quantized(opened, calibration or ()) as final:
        runner = final.load(length)
    scores = asdict(
        evaluation.evaluate(runner, sequences, other.load(length) if other else None, console.progress)
    )
    rows = [
        (name, value if isinstance(value, int) else f"{value:.4f}")
        for name, value in scores.items()
        if value is not None
    ]
    console.result({**scores, "seq_length": length, "kernels": runner.kernels}, table(rows))
