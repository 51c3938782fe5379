"""A GGUF's matrices whose types are none of qtool's grids, as the floats that they mean."""

import logging
from pathlib import Path

from qtool.checkpoint.dequantized import from_codecs
from qtool.checkpoint.dequantized.tensor import Decode, Encoded, Found
from qtool.formats.gguf.reading import Contents
from qtool.formats.gguf.tensors import OffGrid

log = logging.getLogger(__name__)


def find(contents: Contents, path: Path, *, everything: bool) -> Found:
    """With `everything`, the matrices that do lie on a grid become floats too."""
    matrices = contents.off_grid
    kinds = " and ".join(sorted({matrix.kind for matrix in matrices.values()}))
    weights = {name: _encoded(matrix) for name, matrix in matrices.items()}
    if not everything:
        log.warning(
            "%s has %d matrices in %s, which qtool has no kernel for. They are read as floats, so the model "
            "takes more memory and runs slower than in llama.cpp.",
            path.name,
            len(matrices),
            kinds,
        )
    elif contents.quantized:
        weights |= from_codecs.find("gguf", contents.quantized, {}).weights
    return Found(name=f"gguf {kinds}", method="gguf", weights=weights, may_be_rescaled=True)


def _encoded(matrix: OffGrid) -> Encoded:
    def decoder() -> Decode:
        return lambda start, stop: matrix.read_rows(slice(start, stop))

    return Encoded(matrix.shape, (matrix.data,), decoder)
