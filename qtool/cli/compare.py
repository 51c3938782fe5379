"""The command `compare`."""

from typing import Annotated, Unpack

from typer import Argument, Option

from qtool import api
from qtool.api.comparing import ComparisonError
from qtool.api.options import CompareOptions
from qtool.cli.console import console, printable, table
from qtool.cli.options import MODELS_OR_FILES, ModelArgument
from qtool.evaluate.comparison import COLUMNS, Comparison


def compare(
    model: ModelArgument = None,
    file: Annotated[
        list[str] | None,
        Argument(metavar="FILE...", help="Models that were made from MODEL.", autocompletion=MODELS_OR_FILES),
    ] = None,
    quant: Annotated[
        list[str] | None, Option(metavar="SPEC", help="A spec to quantize MODEL by; repeatable.")
    ] = None,
    **options: Unpack[CompareOptions],
) -> None:
    """Show the size, the KL from the original and the speed of several specs and files.

    Examples:
      qtool compare smollm2-135m --quant int4 --quant int8
      qtool compare smollm2-135m --quant iq4_nl theirs.gguf --text held-out.txt --report compare.html
    """
    try:
        comparison = api.compare(model, quant, file, **options)
    except ComparisonError as error:  # The user still wants to see the other models' figures.
        console.stream(_table(error.comparison) + "\n")
        raise
    console.result(comparison.data(), _table(comparison))


def _table(comparison: Comparison) -> str:
    return printable(table([COLUMNS, *(row.cells() for row in [comparison.original, *comparison.rows])]))
