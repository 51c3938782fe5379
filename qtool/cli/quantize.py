"""The command `quantize`."""

from typing import Any

from qtool import api
from qtool.cli.options import DryRun, ModelArgument, Output, Quant
from qtool.cli.summary import show


def quantize(
    model: ModelArgument = None,
    quant: Quant = None,
    output: Output = None,
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Quantize a model into a compressed-tensors folder.

    Examples:
      qtool quantize smollm2-135m --quant int4 -o quantized
      qtool quantize smollm2-135m --quant '{"linear:int4-gptq": {}}' --dry-run
      qtool quantize smollm2-135m --quant int8 --for vllm
    """
    show(api.quantize(model, quant, output, dry_run=dry_run, **options))  # type: ignore[call-overload]
