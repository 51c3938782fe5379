"""The bytes of an output, before it is written. Each format's own encoder is tried on a few blank rows."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from qtool.formats import artifact
from qtool.models.config import BLOCK_EMBEDDING, EMBEDDING, HEAD
from qtool.models.native import NativeModel, require_native
from qtool.models.pretrained import Pretrained
from qtool.numerics.weight import Weight, rounded
from qtool.quantize.job import Job
from qtool.spec import Scheme
from qtool.spec.constraints import in_block

_ROWS = 32  # Every format packs this many rows into whole words.
_TYPICAL_LINEAR = "model.layers.10.self_attn.o_proj"  # It stands for all of the blocks' linears.
_ZIPPED_BYTES_PER_LAYER = 25  # A linear's record takes about this much of a compressed manifest.


@dataclass(frozen=True)
class OutputDescription:
    """What is to be written."""

    model: Pretrained  # Where there is a job, this is the float model. For one file, it is a `NativeModel`.
    schemes: Mapping[str, Scheme]
    tied: bool
    scale_dtype: torch.dtype
    length: int = 0  # This is the length of a compiled file's cache.

    @classmethod
    def of(cls, model: Pretrained, job: Job | None, length: int = 0) -> "OutputDescription":
        dtype = model.checkpoint.dtype
        if job is None:
            return cls(model, model.schemes, model.outline.tied, dtype, length)
        schemes = {module: recipe.scheme for module, recipe in job.plan.recipes.items()}
        if isinstance(model, NativeModel) and model.is_view:
            schemes = model.schemes_from(schemes)
        return cls(model, schemes, job.shares_head(), job.scale_dtype, length)

    @property
    def native_model(self) -> NativeModel:
        """The model, for an output that is one file."""
        return require_native(self.model, "This format")

    @property
    def weights(self) -> int:
        """The number of the model's weights."""
        return sum(math.prod(shape) for shape in self.model.outline.tensor_shapes.values())

    def embedding_memory(self) -> int:
        """Return the most bytes that reading and encoding the embedding or the head holds at once."""
        outline = self.model.outline
        is_quantized = EMBEDDING in self.schemes or HEAD in self.schemes
        # Codes take a byte each, and encoding them needs two more.
        bytes_per_weight = 3 if is_quantized else self.model.checkpoint.dtype.itemsize
        return outline.vocab_size * outline.hidden * bytes_per_weight

    def carried(self) -> int:
        """Return the bytes of an artifact's zip of the tokenizer and the manifest."""
        return len(artifact.bundle(self.model.tokenizer_files)) + _ZIPPED_BYTES_PER_LAYER * len(self.schemes)

    def tensors(self, stored: Callable[[str, Weight], int], *, can_tie: bool = True) -> int:
        """Return the bytes of all but the copied tensors. `stored` gives those of a weight or a vector."""
        outline = self.model.outline
        shapes = {name: shape for name, shape in outline.tensor_shapes.items() if name not in outline.copied}
        if self.tied and can_tie:
            del shapes[f"{HEAD}.weight"]
        tensor_bytes = self.tensor_sizer(stored)
        modules = {name.removesuffix(".weight"): shape for name, shape in shapes.items()}
        return sum(tensor_bytes(module, self.schemes.get(module), shape) for module, shape in modules.items())

    def tensor_sizer(
        self, stored: Callable[[str, Weight], int]
    ) -> Callable[[str, Scheme | None, tuple[int, ...]], int]:
        """Return a function that gives a tensor's bytes from its module, scheme and shape.

        The bytes are linear in the number of rows, so two small samples give them for any number.
        """

        @functools.cache
        def sample_bytes(module: str, scheme: Scheme | None, shape: tuple[int, ...]) -> int:
            return stored(module, self._blank(scheme, shape))

        def tensor_bytes(module: str, scheme: Scheme | None, shape: tuple[int, ...]) -> int:
            shape = shape or (1,)  # Some activations have a parameter that is a single number.
            sampled = _TYPICAL_LINEAR if in_block(module) and module != BLOCK_EMBEDDING else module
            rows = max(_ROWS, scheme.grid_info.row_multiple) if scheme else _ROWS
            small = sample_bytes(sampled, scheme, (rows, *shape[1:]))
            large = sample_bytes(sampled, scheme, (2 * rows, *shape[1:]))
            return math.ceil(small + (large - small) * (shape[0] / rows - 1))

        return tensor_bytes

    def _blank(self, scheme: Scheme | None, shape: tuple[int, ...]) -> Weight:
        if scheme is None:
            return torch.zeros(shape, dtype=self.model.checkpoint.dtype)
        rows, width = shape
        one_row = rounded(torch.ones(1, width), scheme, self.scale_dtype)
        input_scale = torch.ones(1) if scheme.static else None
        return replace(one_row[torch.zeros(rows, dtype=torch.long)], input_scale=input_scale)
