"""A model that the preset has quantized, whose random weights are drawn on the device and never stored.

Reading Llama-3-8B from disk takes longer than timing it, and the script loads it a dozen times.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

import models
import torch
from setting import PRESET

from qtool import tokenizers
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.families import read_config
from qtool.models.native import NativeModel
from qtool.models.structure import outline_of, tensor_shapes
from qtool.numerics.weight import Weight, rounded, row_chunks, stack
from qtool.quantize.plan import plan_outline
from qtool.runtime.loading import CheckpointModel
from qtool.spec import Scheme
from qtool.spec.load import load_spec

_ELEMENTS_AT_ONCE = 1 << 25


def describe(schemes: Mapping[str, Scheme]) -> dict:
    """Say how a model holds its blocks, head and embedding, for a row to show what was measured."""
    in_blocks = dict(schemes)
    tables = {"head": in_blocks.pop(HEAD, "float"), "embedding": in_blocks.pop(EMBEDDING, "float")}
    blocks = ", ".join(sorted({str(scheme) for scheme in in_blocks.values()}))
    return {"blocks": blocks, **{name: str(scheme) for name, scheme in tables.items()}}


class DrawnCheckpoint(Mapping[str, Weight]):
    """It has what a `Decoder` asks of a `Checkpoint`. All the blocks have the same values."""

    dtype = torch.bfloat16
    fp8_cache = False

    def __init__(self, config: dict, device: torch.device) -> None:
        decoder_config = read_config(config)
        recipes = plan_outline(load_spec(PRESET), outline_of(decoder_config)).recipes
        self.shapes = dict(tensor_shapes(decoder_config))
        self.schemes = {f"{module}.weight": recipe.scheme for module, recipe in recipes.items()}
        self.device = device
        self._drawn: dict[str, Weight] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Weight:
        """Each block gets a copy, since blocks that shared memory could find it in the L2 cache."""
        in_any_block = re.sub(r"\.\d+\.", ".", name)
        if in_any_block not in self._drawn:
            self._drawn[in_any_block] = self.draw(self.shapes[name], self.schemes.get(name))
        weight = self._drawn[in_any_block]
        return weight if in_any_block == name else weight[torch.arange(weight.shape[0], device=self.device)]

    def chunks(self, name: str) -> Iterator[Weight]:
        yield self[name]

    def draw(self, shape: tuple[int, ...], scheme: Scheme | None) -> Weight:
        if len(shape) == 1:
            return models.random_tensor(shape, self.device)
        parts: list[Weight] = []
        for rows in row_chunks(shape, _ELEMENTS_AT_ONCE):
            matrix = models.random_tensor((len(range(shape[0])[rows]), shape[1]), self.device)
            parts.append(rounded(matrix, scheme, self.dtype) if scheme else matrix)
        return stack(parts)

    def bytes_of(self, name: str) -> int:
        shape = self.shapes[name]
        scheme = self.schemes.get(name)
        itemsize = self.dtype.itemsize
        return scheme.bytes(shape, itemsize) if scheme else itemsize * torch.Size(shape).numel()


class DrawnModel(NativeModel):
    def __init__(self, config: dict, checkpoint: DrawnCheckpoint) -> None:
        self.config = read_config(config)
        self.outline = outline_of(self.config)
        self.checkpoint = checkpoint

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.load({"tokenizer.json": models.tokenizer_json(self.config.vocab_size).encode()})


class OpenedDrawnModel(CheckpointModel):
    """Its `load` makes the runner that `qtool generate` would make for a folder."""

    ranks = 1

    def __init__(self, config: dict, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self.pretrained = DrawnModel(config, DrawnCheckpoint(config, device))
        self.max_positions = config["max_position_embeddings"]
