"""The command `export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from qtool import api
from qtool.cli.options import DryRun, ModelArgument, Output, Quant
from qtool.cli.summary import show
from qtool.errors import InputError

# This is the type of torchchat's --output-*-path flags, each of which gives both the path and the format.
_TorchchatOutput = Annotated[Path | None, Option(hidden=True)]


def export(
    model: ModelArgument = None,
    quant: Quant = None,
    output: Output = None,
    dry_run: DryRun = False,
    output_dso_path: _TorchchatOutput = None,
    output_aoti_package_path: _TorchchatOutput = None,
    output_pte_path: _TorchchatOutput = None,
    **options: Any,
) -> None:
    """Write a model, quantized if asked, as a compiled file or in a server's format.

    Examples:
      qtool export smollm2-135m --quant int4 -o model.so
      qtool export smollm2-135m --size 100MB -o model.gguf
      qtool export smollm2-135m --quant int8 --for vllm -o served
    """
    # The key is the format that a flag implies. --output implies none.
    by_format = {None: output, "so": output_dso_path, "pt2": output_aoti_package_path, "pte": output_pte_path}
    given = [(format, str(path)) for format, path in by_format.items() if path is not None]
    if len(given) > 1:
        raise InputError("More than one output was named. Export each in a command of its own.")
    implied_format, output_path = given[0] if given else (None, None)
    format = options.pop("format") or implied_format
    if implied_format and str(format).lower() != implied_format:
        raise InputError(f"{output_path} and --format name different formats. Make them agree.")
    show(api.export(model, quant, output_path, format=format, dry_run=dry_run, **options))  # type: ignore[call-overload]
