"""quantize and export."""

from typing import Literal, Unpack, overload

from qtool.api.export_request import ExportRequest
from qtool.api.options import ExportOptions, Name, QuantizeOptions, Spec, check_keywords
from qtool.api.results import Planned, Written
from qtool.errors import InputError
from qtool.system.progress import warnings_logged


@overload
def quantize(
    model: Name | None,
    quant: Spec,
    output: Name | None = None,
    *,
    dry_run: Literal[False] = False,
    **options: Unpack[QuantizeOptions],
) -> Written: ...
@overload
def quantize(
    model: Name | None,
    quant: Spec,
    output: Name | None = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[QuantizeOptions],
) -> Planned: ...
def quantize(
    model: Name | None,
    quant: Spec,
    output: Name | None = None,
    *,
    dry_run: bool = False,
    **options: Unpack[QuantizeOptions],
) -> Written | Planned:
    """Quantize a float model into a compressed-tensors folder, or into the format of `consumer`."""
    check_keywords(options, QuantizeOptions)
    if quant is None:
        raise InputError("There is no spec to quantize by. Give one, such as 'int4'.")
    return _fill(ExportRequest(model, quant, output=output, own=True, dry_run=dry_run, **options))


@overload
def export(
    model: Name | None,
    quant: Spec | None = None,
    output: Name | None = None,
    *,
    dry_run: Literal[False] = False,
    **options: Unpack[ExportOptions],
) -> Written: ...
@overload
def export(
    model: Name | None,
    quant: Spec | None = None,
    output: Name | None = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[ExportOptions],
) -> Planned: ...
def export(
    model: Name | None,
    quant: Spec | None = None,
    output: Name | None = None,
    *,
    dry_run: bool = False,
    **options: Unpack[ExportOptions],
) -> Written | Planned:
    """Write a model, quantized if there is a spec, as a compiled file or in a server's format."""
    check_keywords(options, ExportOptions)
    return _fill(ExportRequest(model, quant, output=output, dry_run=dry_run, **options))


def _fill(order: ExportRequest) -> Written | Planned:
    from qtool.api.production import Production

    with warnings_logged() as warnings:
        production = Production(order)
        production.announce()
        if order.dry_run:
            return production.planned(warnings)
        if order.is_preview:
            order.fetch_weights()
            production = Production(order)
        return production.write(warnings)
