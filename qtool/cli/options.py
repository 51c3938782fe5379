"""Options that several commands share. The second spellings are torchchat's."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _hidden(*names: str) -> Any:
    return Option(*names, hidden=True)


_MODEL = "A Hub id, an alias, a checkpoint's folder or file, or anything that qtool wrote."
RequiredModel = Annotated[str, Argument(metavar="MODEL", help="A Hub id or an alias.")]
Model = Annotated[
    str | None,
    Argument(
        metavar="MODEL", help=f"{_MODEL} Default: $QTOOL_MODEL, the current folder, or the last download."
    ),
]
CheckpointPath = Annotated[str | None, _hidden("--checkpoint-path")]
ArtifactPath = Annotated[str | None, _hidden("--dso-path", "--aoti-package-path", "--pte-path")]
TokenizerPath = Annotated[
    Path | None, Option(help="A tokenizer file or folder to use in place of the model's.")
]
ParamsPath = Annotated[
    Path | None, Option(help="A params.json or config.json, where the checkpoint has none.")
]
Adapter = Annotated[
    Path | None, Option(metavar="DIR", help="A LoRA adapter to merge, from PEFT or torchtune.")
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Token = Annotated[str | None, Option("--hf-token", help="For gated and private models. Default: $HF_TOKEN.")]

_SPEC = "The spec: inline JSON, a file, - for stdin, or a preset."
RequiredQuant = Annotated[str, Option("--quant", "--quantize", metavar="SPEC", help=_SPEC)]
Quant = Annotated[str | None, Option("--quant", "--quantize", metavar="SPEC", help=_SPEC)]
Calibration = Annotated[
    list[Path] | None, Option(help="A text, JSONL or Parquet file; repeatable. Default: the shipped corpus.")
]
BatchSize = Annotated[int, Option(min=1, help="Calibration sequences to run at a time.")]
CalibrationSeed = Annotated[int, Option(help="Chooses the calibration text.")]
Strict = Annotated[bool, Option("--strict", help="Exit 4 rather than use a weaker method for any layer.")]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check everything and show the plan, but write nothing.")]
MaxMemory = Annotated[
    str | None, Option(metavar="SIZE", help="A cap such as 20GiB: on the GPU if one works, else on the host.")
]
Devices = Annotated[int | None, Option(min=1, max=1024, help="Calibrate on so many GPUs, or CPU processes.")]
TensorParallel = Annotated[int | None, Option(min=1, max=1024, help="Split the model among so many ranks.")]

Dtype = Annotated[
    str | None, Option(help="float32, float16, bfloat16 or fast. Default: the checkpoint's own.")
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N, xpu, mps or fast. Default: the best present.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="CPU threads. Default: one for each core.")]

MaxNewTokens = Annotated[int, Option(min=1, help="The most tokens to generate.")]
Temperature = Annotated[
    float | None,
    Option(help="0 takes the likeliest token. Default: 0, or 0.8 beside another sampling option."),
]
TopK = Annotated[int | None, Option(help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that hold this probability.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
System = Annotated[str | None, Option(help="A system message for the chat template.")]
Context = Annotated[
    int | None, Option("--max-seq-length", min=1, help="The most tokens that the cache holds.")
]
