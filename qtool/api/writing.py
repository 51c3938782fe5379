"""The verbs `quantize` and `export`."""

from typing import Literal, Unpack, overload

from qtool.api.export_request import ExportRequest
from qtool.api.lazy_model import LazyModel
from qtool.api.options import ExportOptions, Name, QuantizeOptions, Spec, with_defaults
from qtool.api.results import Planned, Written
from qtool.errors import InputError, option


@overload
def quantize(
    model: Name | None,
    quant: Spec | None = None,
    output: Name | None = None,
    *,
    dry_run: Literal[False] = False,
    **options: Unpack[QuantizeOptions],
) -> Written: ...
@overload
def quantize(
    model: Name | None,
    quant: Spec | None = None,
    output: Name | None = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[QuantizeOptions],
) -> Planned: ...
def quantize(
    model: Name | None,
    quant: Spec | None = None,
    output: Name | None = None,
    *,
    dry_run: bool = False,
    **options: Unpack[QuantizeOptions],
) -> Written | Planned:
    """Quantize a float model into a compressed-tensors folder, or into the format of `consumer`."""
    checked = with_defaults(QuantizeOptions, options)
    if quant is None and checked["size"] is None:
        raise InputError(
            f"There is no spec to quantize by. Give {option('quant', 'int4')}, or {option('size', '900MB')}."
        )
    return run_request(
        ExportRequest.of(model, quant, output, given={**checked}, dry_run=dry_run, prefers_checkpoint=True)
    )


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
    return run_request(ExportRequest.of(model, quant, output, given=options, dry_run=dry_run))


def run_request(request: ExportRequest) -> Written | Planned:
    # This imports torch, so it comes only after the request's words have been checked.
    from qtool.api.pipeline import run_export

    model = LazyModel(
        request.model_request,
        dry_run=request.dry_run,
        text_only=request.options["text_only"],
        for_one_file=request.is_one_file,
    )
    return run_export(request, model)
