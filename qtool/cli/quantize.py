"""quantize."""

from typing import Any

from qtool import api
from qtool.cli import options as o
from qtool.cli.summary import show


def quantize(quant: o.RequiredQuant, model: o.Model = None, output: o.Output = None, **options: Any) -> None:
    """Quantize a model into a compressed-tensors folder."""
    show(api.quantize(model, quant, output, **options))
