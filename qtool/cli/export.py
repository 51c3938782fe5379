"""export."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from qtool import api
from qtool.cli import options as o
from qtool.cli.completion import among
from qtool.cli.summary import show
from qtool.errors import InputError
from qtool.formats.names import FORMATS

_Hidden = Annotated[Path | None, Option(hidden=True)]  # torchchat's


def export(
    model: o.Model = None,
    quant: o.Quant = None,
    output: o.Output = None,
    format: Annotated[
        str | None,
        Option(
            help=f"{', '.join(FORMATS)}. Default: the output's suffix, else so.",
            autocompletion=among(lambda: FORMATS),
        ),
    ] = None,
    max_seq_length: Annotated[int | None, Option(min=1, help="The cache's length. Default: 2048.")] = None,
    tensor_parallel: o.TensorParallel = None,
    output_dso_path: _Hidden = None,
    output_aoti_package_path: _Hidden = None,
    output_pte_path: _Hidden = None,
    **options: Any,
) -> None:
    """Write a model, quantized if asked, as a compiled file or in a server's format."""
    outputs = {None: output, "so": output_dso_path, "pt2": output_aoti_package_path, "pte": output_pte_path}
    given = [(kind, str(path)) for kind, path in outputs.items() if path is not None]
    if len(given) > 1:
        raise InputError("More than one output was named. Export each in a command of its own.")
    kind, output = given[0] if given else (None, None)
    if kind and format and format.lower() != kind:
        raise InputError(f"{output} and --format name different formats. Make them agree.")
    options |= {
        "format": format or kind,
        "max_seq_length": max_seq_length,
        "tensor_parallel": tensor_parallel,
    }
    show(api.export(model, quant, output, **options))
