"""The gguf package, which is an extra."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtool.errors import missing_extra


def library() -> Any:
    try:
        import gguf
    except ImportError:
        raise missing_extra("GGUF", "gguf", "gguf") from None
    return gguf


def dequantized_rows(data: np.ndarray, kind: str) -> Tensor:
    """Decode rows with the gguf package. It loops over 16 rows at a time, so it is given them as one."""
    gguf = library()
    values = gguf.quants.dequantize(data.reshape(1, -1), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(values).view(len(data), -1)
