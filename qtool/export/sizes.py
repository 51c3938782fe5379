"""The bytes of an output, before it is written. Each format's own encoder is tried on a few blank rows."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from qtool.formats import artifact
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.layout import tensor_shapes
from qtool.models.pretrained import Pretrained
from qtool.numerics.weight import QuantizedWeight, Weight
from qtool.quantize.job import Job
from qtool.spec import Scheme
from qtool.spec.constraints import in_block

_ROWS = 32  # every format packs so many into whole words
_TYPICAL = "model.layers.10.self_attn.o_proj"


@dataclass(frozen=True)
class OutputDescription:
    """What is to be written."""

    model: Pretrained  # or the float one that it will be made from
    schemes: Mapping[str, Scheme]
    tied: bool
    scales: torch.dtype
    length: int = 0  # of a compiled file's cache

    @classmethod
    def of(cls, model: Pretrained, job: Job | None, length: int = 0) -> "OutputDescription":
        dtype = model.checkpoint.dtype
        if job is None:
            return cls(model, model.schemes, model.config.tied, dtype, length)
        schemes = {module: recipe.scheme for module, recipe in job.plan.recipes.items()}
        return cls(model, schemes, job.shares_head(), job.scale_dtype, length)

    @property
    def weights(self) -> int:
        return sum(math.prod(shape) for _, shape in tensor_shapes(self.model.config))

    def embedding_memory(self) -> int:
        """The most that reading and encoding the embedding or the head holds at once."""
        c, itemsize = self.model.config, self.model.checkpoint.dtype.itemsize
        return c.vocab_size * c.hidden * (3 if {EMBEDDING, HEAD} & self.schemes.keys() else itemsize)

    def carried(self) -> int:
        """The zip of the tokenizer and the manifest."""
        return len(artifact.bundle(self.model.tokenizer_files)) + 25 * len(self.schemes)

    def tensors(self, stored: Callable[[str, Weight], int], tied: bool | None = None) -> int:
        """`stored` gives the bytes of a module's weight, or of a vector."""
        shapes = dict(tensor_shapes(self.model.config))
        if self.tied if tied is None else tied:
            del shapes[f"{HEAD}.weight"]
        measure = self.measurer(stored)
        modules = {name.removesuffix(".weight"): shape for name, shape in shapes.items()}
        return sum(measure(module, self.schemes.get(module), shape) for module, shape in modules.items())

    def measurer(
        self, stored: Callable[[str, Weight], int]
    ) -> Callable[[str, Scheme | None, tuple[int, ...]], int]:
        """A function that gives a tensor's bytes from its module, scheme and shape."""

        @functools.cache
        def samples(kind: str, scheme: Scheme | None, width: tuple[int, ...]) -> list[int]:
            return [stored(kind, self._blank(scheme, (rows, *width))) for rows in (_ROWS, 2 * _ROWS)]

        def measure(module: str, scheme: Scheme | None, shape: tuple[int, ...]) -> int:
            single, double = samples(_TYPICAL if in_block(module) else module, scheme, shape[1:])
            return math.ceil(single + (double - single) * (shape[0] / _ROWS - 1))

        return measure

    def _blank(self, scheme: Scheme | None, shape: tuple[int, ...]) -> Weight:
        if scheme is None:
            return torch.zeros(shape, dtype=self.model.checkpoint.dtype)
        scales = torch.ones(shape[0], shape[1] // scheme.group(shape[1]), dtype=self.scales)
        zeros = None if scheme.symmetric else torch.zeros_like(scales, dtype=torch.uint8)
        input_scale = torch.ones(1) if scheme.static else None
        return QuantizedWeight(torch.zeros(shape, dtype=torch.uint8), scales, zeros, scheme, input_scale)
