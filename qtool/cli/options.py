"""Options that several commands share, under the names of the library's keywords."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qtool import hub
from qtool.cli.completion import among
from qtool.errors import InputError
from qtool.formats.consumers import CONSUMERS
from qtool.formats.manifest import DEFAULT_MAX_KL
from qtool.system.output import user_path

Group = Mapping[str, tuple[Any, Any]]  # each option's annotation and default


def _models() -> Iterable[str]:
    return [*hub.ALIASES, *(model.name for model in hub.cached())]


def _presets() -> Iterable[str]:
    from qtool.spec import presets

    return presets()


def _option(kind: Any, help: str, *names: str, default: Any = None, **settings: Any) -> tuple[Any, Any]:
    return Annotated[
        kind if default is not None else kind | None, Option(*names, help=help, **settings)
    ], default


def _flag(name: str, help: str) -> tuple[Any, Any]:
    return _option(bool, help, name, default=False)


MODELS = among(_models, files=True)
RequiredModel = Annotated[
    str, Argument(metavar="MODEL", help="A Hub id or an alias.", autocompletion=among(_models))
]
Model = Annotated[
    str | None,
    Argument(
        metavar="MODEL",
        help="A Hub id, an alias, a checkpoint's folder or file, or anything that qtool wrote. "
        "Default: $QTOOL_MODEL, the current folder, or the last download.",
        autocompletion=MODELS,
    ),
]
_SPEC = Option(
    "--quant",
    "--quantize",
    metavar="SPEC",
    help="The spec: inline JSON, a file, - for stdin, or a preset.",
    autocompletion=among(_presets, files=True),
)
RequiredQuant = Annotated[str, _SPEC]
Quant = Annotated[str | None, _SPEC]
Output = Annotated[
    str | None,  # A Path would drop the final slash that asks for a folder.
    Option(
        "-o",
        "--output",
        metavar="PATH",
        help="Default: named after the model and scheme.",
        autocompletion=among(list, files=True),
    ),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Token = Annotated[str | None, Option("--hf-token", help="For gated and private models. Default: $HF_TOKEN.")]
Device = Annotated[
    str | None,
    Option(
        help="cpu, cuda, cuda:N, xpu, mps or fast. Default: the best present.",
        autocompletion=among(lambda: ["cpu", "cuda", "xpu", "mps", "fast"]),
    ),
]
TensorParallel = Annotated[int | None, Option(min=1, max=1024, help="Split the model among so many ranks.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The most tokens to generate.")]

EVERYWHERE: Group = {
    "json": _flag("--json", "Print one JSON object, also on failure."),
    "debug": _flag("--debug", "Show the traceback of an error."),
}
FINDING: Group = {
    "revision": (Revision, None),
    "token": (Token, None),
    "params_path": _option(Path, "A params.json or config.json, where the checkpoint has none."),
}
_READING: Group = {
    "calibration": _option(
        list[Path],
        "A text, JSON, CSV or Parquet file; repeatable. Default: the shipped corpus.",
        metavar="FILE",
    ),
    "dtype": _option(
        str,
        "float32, float16, bfloat16 or fast. Default: the checkpoint's own.",
        autocompletion=among(lambda: ["float32", "float16", "bfloat16", "fast"]),
    ),
    "device": (Device, None),
    "threads": _option(int, "CPU threads. Default: one for each core.", min=1, max=1024),
    "adapter": _option(Path, "A LoRA adapter to merge, from PEFT or torchtune.", metavar="DIR"),
    "tokenizer_path": _option(Path, "A tokenizer file or folder to use in place of the model's."),
    **FINDING,
    "checkpoint_path": _option(str, "torchchat's.", hidden=True),
}
_GATING: Group = {
    "max_kl": _option(
        str,
        "Exit 4 if the KL from the original is over this; none for no limit.",
        metavar="X",
        default=str(DEFAULT_MAX_KL),
    ),
}
WRITING: Group = {
    "consumer": _option(
        str,
        f"The program that will run it, which picks the format: {', '.join(CONSUMERS)}.",
        "--for",
        metavar="CONSUMER",
        autocompletion=among(lambda: CONSUMERS),
    ),
    **_GATING,
    "dry_run": _flag("--dry-run", "Check everything and show the plan, but write nothing."),
    "force": _flag("--force", "Replace the output if it exists."),
    "strict": _flag("--strict", "Exit 4 rather than use a weaker method for any layer."),
    "no_verify": _flag("--no-verify", "Do not run the result to measure and check it."),
    "batch_size": _option(int, "Calibration sequences to run at a time.", default=2, min=1),
    "seed": _option(int, "Chooses the calibration text.", default=0),
    "max_memory": _option(
        str, "A cap such as 20GiB: on the GPU if one works, else on the host.", metavar="SIZE"
    ),
    "devices": _option(int, "Calibrate on so many GPUs, or CPU processes.", min=1, max=1024),
    **_READING,
}
EVALUATING: Group = {
    "quant": (Quant, None),
    **_READING,
    "tensor_parallel": (TensorParallel, None),
    "artifact_path": _option(
        str, "torchchat's.", "--dso-path", "--aoti-package-path", "--pte-path", hidden=True
    ),
}
RUNNING: Group = {**EVALUATING, **_GATING}
GENERATING: Group = {
    "system": _option(str, "A system message for the chat template."),
    "temperature": _option(
        float, "0 takes the likeliest token. Default: 0, or 0.8 beside another sampling option."
    ),
    "top_k": _option(int, "Sample among this many likeliest tokens."),
    "top_p": _option(float, "Sample among the likeliest tokens that hold this probability."),
    "seed": _option(int, "Makes sampling repeatable."),
    "max_seq_length": _option(int, "The most tokens that the cache holds.", min=1),
    **RUNNING,
}


def keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A command's arguments as the library takes them."""
    found = dict(arguments)
    for name in ("checkpoint_path", "artifact_path"):  # torchchat names a model and then its file
        if path := found.pop(name, None):
            found["model"] = path
    if found.get("model") != arguments.get("model") and not user_path(found["model"]).exists():
        raise InputError(f"{found['model']} does not exist. Check the path.")
    if "no_verify" in found:
        found["verify"] = not found.pop("no_verify")
    if isinstance(found.get("max_kl"), str):
        found["max_kl"] = _limit(found["max_kl"])
    return found


def _limit(text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--max-kl is '{text}'. Give a number from 0 up, or none for no limit.") from None
