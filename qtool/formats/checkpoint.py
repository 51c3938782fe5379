"""Checkpoint: a lazy map from Hugging Face's names to weights, cast one tensor at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.formats import compressed_tensors, manifest
from qtool.formats.shards import find_tensors
from qtool.output import MANIFEST
from qtool.spec import Scheme
from qtool.text import read_bytes, read_json
from qtool.weight import Weight

_FLOATS = {"F32": torch.float32, "F64": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_finite(tensor: Tensor) -> bool:
    """Like isfinite().all(), without a second tensor of the same size."""
    return all(math.isfinite(bound) for bound in tensor.aminmax())


class Checkpoint(Mapping[str, Weight]):
    """Opening one reads its config and headers, and no weight. `dtype` defaults to its own."""

    def __init__(self, path: Path, dtype: torch.dtype | None = None) -> None:
        self.folder = path if path.is_dir() else path.parent
        self.config = _read_config(self.folder)
        self.manifest: dict[str, Any] | None = None
        if (file := self.folder / MANIFEST).is_file():
            self.manifest = manifest.decode(read_bytes(file), file)
        self._stored = find_tensors(path)
        self.shapes = {name: stored.shape for name, stored in self._stored.items()}
        self.schemes: dict[str, Scheme] = {}
        self.kv_cache = False  # whether it holds the scales of an FP8 cache
        if settings := self.config.get("quantization_config"):
            self._find_quantized(compressed_tensors.read_description(settings, self.folder / "config.json"))
        self.dtype = dtype or self._own_dtype()

    def _find_quantized(self, description: compressed_tensors.Description) -> None:
        self.kv_cache = description.kv_cache
        for stored in self._stored.values():
            name = stored.name.removesuffix("_packed")
            if not name.endswith(".weight") or len(stored.shape) != 2:
                continue
            if scheme := description.scheme(name.removesuffix(".weight")):
                self.shapes[name] = compressed_tensors.shape_of(name, scheme, self._stored)
                self.schemes[name] = scheme
                self.shapes.pop(compressed_tensors.input_scale_name(name), None)
                for suffix in compressed_tensors.SUFFIXES:
                    self.shapes.pop(name + suffix, None)
            elif stored.dtype not in _FLOATS:
                raise InputError(
                    f"{name} in {stored.file} is quantized, but config.json gives it no scheme. "
                    "Check that config.json belongs to these weights."
                )

    @property
    def quantized(self) -> bool:
        return bool(self.schemes) or self.kv_cache

    def _own_dtype(self) -> torch.dtype:
        elements: Counter[torch.dtype] = Counter()
        for stored in self._stored.values():
            if stored.dtype in _FLOATS:
                elements[_FLOATS[stored.dtype]] += math.prod(stored.shape)
        return max(elements, key=elements.__getitem__, default=torch.float32)

    def size(self) -> int:
        """About how many bytes its weights take at the target dtype."""
        sizes = dict.fromkeys(_FLOATS, self.dtype.itemsize) | {"I8": 1, "F8_E4M3": 1}
        return sum(math.prod(stored.shape) * sizes.get(stored.dtype, 4) for stored in self._stored.values())

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Weight:
        if name.endswith(compressed_tensors.KV_SCALES):
            return self._divisor(name, self._stored[name].read(torch.float32))
        if name not in self.schemes:
            return self.tensor(name)
        weight = compressed_tensors.decode(name, self.schemes[name], self._stored)
        if weight.scales.dtype not in _FLOATS.values() or not is_finite(weight.scales):
            raise self._damaged(f"{name}_scale")
        if weight.scheme.type == "fp" and int((weight.codes & 0x7F).max()) == 0x7F:  # E4M3's NaN
            raise self._damaged(name)
        if weight.input_scale is not None:
            self._divisor(compressed_tensors.input_scale_name(name), weight.input_scale)
        return weight

    def _divisor(self, name: str, scale: Tensor) -> Tensor:
        if not 0 < float(scale) < math.inf:
            raise InputError(
                f"{name} in {self._stored[name].file} is {float(scale)}, and a scale must be positive "
                "and finite. Quantize the original model again."
            )
        return scale

    def tensor(self, name: str) -> Tensor:
        """A float tensor, at the target dtype."""
        stored = self._stored[name]
        if stored.dtype not in _FLOATS:
            raise InputError(f"{name} in {stored.file} is {stored.dtype}, not a float. Use the float model.")
        tensor = stored.read(self.dtype)
        if is_finite(tensor):
            return tensor
        if is_finite(stored.read(torch.float32)):
            raise InputError(
                f"{name} has values too large for {dtype_name(self.dtype)}. Use --dtype bfloat16."
            )
        raise self._damaged(name)

    def _damaged(self, name: str) -> InputError:
        return InputError(
            f"{name} in {self._stored[name].file} holds NaN or infinite values. "
            "The checkpoint is damaged: download it again, or use an earlier save."
        )


def _read_config(folder: Path) -> dict[str, Any]:
    if (folder / "adapter_config.json").is_file():
        raise InputError(
            f"{folder} holds a LoRA adapter, not a whole model. "
            "Merge it into its base model (peft's merge_and_unload), and save that in a new folder."
        )
    if not (folder / "config.json").exists():
        raise InputError(f"{folder} has no config.json. Name a Hugging Face checkpoint's folder.")
    return read_json(folder / "config.json")
