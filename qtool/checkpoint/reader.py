"""Checkpoint: a lazy map from Hugging Face's names to weights, cast one tensor at a time."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool.checkpoint import meta_layout, previews, weights
from qtool.checkpoint.adapter import Adapter, blocks, rescaled
from qtool.checkpoint.shards import stem_of
from qtool.errors import InputError
from qtool.formats import codecs, gguf
from qtool.formats.compressed_tensors import KV_SCALES, input_scale_name
from qtool.formats.file_version import FileVersion
from qtool.formats.manifest import Manifest
from qtool.formats.stored import ALL, FLOATS, Quantized, Stored
from qtool.numerics.weight import Weight, row_chunks
from qtool.spec import Scheme
from qtool.system.output import MANIFEST, folder_of
from qtool.system.text import read_bytes

log = logging.getLogger(__name__)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_finite(tensor: Tensor) -> bool:
    """Like isfinite().all(), without a second tensor of the same size."""
    return all(math.isfinite(bound) for bound in tensor.aminmax())


class Checkpoint(Mapping[str, Weight]):
    """Opening one reads its config and headers, and no weight. `dtype` defaults to its own."""

    def __init__(
        self,
        path: Path,
        dtype: torch.dtype | None = None,
        params: Path | None = None,
        adapter: Path | None = None,
        rank: int = 0,
    ) -> None:
        """`rank` says which part to read, where the folder has one for each rank."""
        self._changes: tuple[Callable[[str, Weight], Weight], ...] = ()
        self.folder = folder_of(path)
        self.format, self.kv_cache = "hf", False  # the second: whether it holds the scales of an FP8 cache
        self.carried: dict[str, bytes] | None = None  # the small files, where they lie inside the one
        self._quantized: dict[str, Quantized] = {}
        self.manifest: Manifest | None = None
        self.config: dict[str, Any]
        self._stored: dict[str, Stored]
        if gguf.is_gguf(path):
            self._open_gguf(path)
        else:
            if (file := self.folder / MANIFEST).is_file():
                self.manifest = Manifest.decode(read_bytes(file), file)
            if self.ranks > 1:
                path = self.folder / f"{stem_of(rank)}.safetensors.index.json"
            self.config, self._stored = weights.read(path, params, adapter)
            if meta_layout.is_foreign(stored.name for stored in self._stored.values()):
                self.format = "meta"
            self._find_quantized()
        # Another tool may have folded channel scales into the weights, and keeps no record of them.
        self.quantized_elsewhere = bool(self._quantized) and not (self.manifest and self.manifest.layers)
        self.stored_dtype = self._own_dtype()
        self.dtype = dtype or self.stored_dtype
        files = self._tensor_files() | set(self.folder.glob("consolidated.*.pth"))
        self.adapter = Adapter(adapter) if adapter else None
        if self.adapter:
            self._merge(self.adapter, path if self.carried else self.folder, self.stored_dtype)
            files.add(self.adapter.file)
        self._files = sorted(files)
        self._index()

    def _open_gguf(self, path: Path) -> None:
        version = FileVersion(path)
        with version.unchanged():
            self.config, self.carried, floats, quantized = gguf.read(path)
        self.format = "gguf"
        self.manifest = Manifest.decode(self.carried[MANIFEST], path)
        self._stored = {name: replace(each, version=version) for name, each in floats.items()}
        self._quantized = {
            name: replace(each, read=version.unchanged()(each.read)) for name, each in quantized.items()
        }

    def _merge(self, adapter: Adapter, path: Path, own_dtype: torch.dtype) -> None:
        """A quantized weight that the adapter changes becomes a float one."""
        if self.ranks > 1:
            raise InputError(f"{path} is split for {self.ranks} ranks. Give --adapter the original model.")
        merged = self.manifest.adapter if self.manifest else None
        if merged and merged.sha256 == adapter.record().sha256:
            raise InputError(f"{path} has the adapter {merged.name} merged in already. Leave out --adapter.")
        factors = rescaled.factors_for(adapter, path, self.manifest, quantized=bool(self._quantized))
        self._stored, self.config = blocks.replicated(self._stored, self.config, adapter.settings)
        label = next(name for name, dtype in FLOATS.items() if dtype == own_dtype)
        floats = {name: rescaled.dequantized(each, name, label) for name, each in self._quantized.items()}
        originals = {
            name: rescaled.unfolded(each, factors.get(name)) for name, each in (self._stored | floats).items()
        }
        was_tied = bool(self.manifest and self.manifest.source_tied)
        changed, entries = adapter.merge(originals, self.config, was_tied=was_tied)
        self.config = self.config | entries
        self._stored |= {name: rescaled.folded(each, factors.get(name)) for name, each in changed.items()}
        widened = changed.keys() & self._quantized.keys()
        if widened:
            log.warning(
                "The adapter changes %d quantized weights, which are kept as floats. For a smaller model, "
                "name the float one, with --adapter and --quant.",
                len(widened),
            )
            self._quantized = {name: each for name, each in self._quantized.items() if name not in widened}
        if widened and self.manifest:
            layers = self.manifest.layers
            kept = {module: record for module, record in layers.items() if f"{module}.weight" not in widened}
            self.manifest = self.manifest.updated(layers=kept)

    def _find_quantized(self) -> None:
        def packed() -> Iterator[Stored]:
            return (
                t
                for t in self._stored.values()
                if t.name.endswith(("weight", "_packed")) and t.dtype not in FLOATS
            )

        if not (found := codecs.identify(self.config, self.folder, any(packed()))):
            return
        codec, settings, source = found
        tensors = dict(self._stored)
        self.format, (self._quantized, self.kv_cache) = codec.NAME, codec.find(settings, tensors, source)
        used = {id(tensor) for weight in self._quantized.values() for tensor in weight.tensors}
        self._stored = {name: tensor for name, tensor in tensors.items() if id(tensor) not in used}
        if stray := next(packed(), None):
            raise InputError(
                f"{stray.name.removesuffix('_packed')} in {stray.file} is quantized, but config.json gives "
                "it no scheme. Check that config.json belongs to these weights."
            )

    def _index(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {name: each.shape for name, each in self._stored.items()}
        self.shapes |= {name: each.shape for name, each in self._quantized.items()}
        self.shapes |= {
            name: (1,) for name, shape in self.shapes.items() if name.endswith(KV_SCALES) and not shape
        }
        self.schemes: dict[str, Scheme] = {name: each.scheme for name, each in self._quantized.items()}

    def unstacked(self, stacks: Mapping[str, Mapping[str, Sequence[int]]]) -> "Checkpoint":
        """A view in which each of these modules is replaced by its parts, which are the rows given."""
        view = copy.copy(self)
        view._stored, view._quantized = dict(self._stored), dict(self._quantized)
        tables: tuple[dict[str, Any], ...] = view._stored, view._quantized
        for table in tables:
            for module, parts in stacks.items():
                whole = table.get(name := f"{module}.weight")
                if whole and whole.shape[:1] == (sum(map(len, parts.values())),):
                    table |= {
                        f"{part}.weight": whole.picked(torch.tensor(rows)) for part, rows in parts.items()
                    }
                    del table[name]
        view._index()
        return view

    def mapped(self, change: Callable[[str, Weight], Weight]) -> "Checkpoint":
        """A view whose items pass through `change`. Its shapes and schemes stay as they are stored."""
        view = copy.copy(self)
        view._changes = (*self._changes, change)
        return view

    @property
    def ranks(self) -> int:
        return self.manifest.tensor_parallel if self.manifest else 1

    def files(self) -> list[Path]:
        """Those that its tensors may come from."""
        return self._files

    def _tensor_files(self) -> set[Path]:
        tensors = (*self._stored.values(), *(t for each in self._quantized.values() for t in each.tensors))
        return {tensor.file for tensor in tensors}

    @property
    def is_preview(self) -> bool:
        """Whether its weights are still on the Hub."""
        return any(map(previews.is_placeholder, self.files()))

    @property
    def quantized(self) -> bool:
        return bool(self.schemes) or self.kv_cache

    def _own_dtype(self) -> torch.dtype:
        elements: Counter[torch.dtype] = Counter()
        grids = [
            weight.tensors[0] for weight in self._quantized.values() if self.format == "compressed-tensors"
        ]
        for stored in (*self._stored.values(), *grids):
            if stored.dtype in FLOATS:
                elements[FLOATS[stored.dtype]] += math.prod(stored.shape)
        return max(elements, key=elements.__getitem__, default=torch.float32)

    def sizes(self) -> dict[str, int]:
        """About how many bytes each weight takes as it is stored."""
        floats = {
            n: math.prod(t.shape) * FLOATS.get(t.dtype, torch.uint8).itemsize for n, t in self._stored.items()
        }
        return floats | {
            name: each.scheme.bytes(each.shape, FLOATS.get(each.tensors[0].dtype, torch.float16).itemsize)
            for name, each in self._quantized.items()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Weight:
        return reduce(lambda weight, change: change(name, weight), self._changes, self._read(name))

    def chunks(self, name: str) -> Iterator[Weight]:
        """A tensor's rows, some at a time. A float one is never held whole."""
        whole = (
            None if name in self._stored and len(self.shapes[name]) == 2 and not self._changes else self[name]
        )
        for rows in row_chunks((*(self.shapes[name] if whole is None else whole.shape), 1), 1 << 24):
            yield self.tensor(name, rows) if whole is None else whole[rows]

    def _read(self, name: str) -> Weight:
        if name.endswith(KV_SCALES):
            return _divisor(name, self._stored[name].file, self._stored[name].read(torch.float32).reshape(1))
        if name not in self._quantized:
            return self.tensor(name)
        weight = self._quantized[name].read()
        file = self._quantized[name].tensors[0].file
        if weight.scales.dtype not in FLOATS.values() or not is_finite(weight.scales):
            raise _damaged(f"{name}_scale", file)
        if weight.scheme.type == "fp" and int((weight.codes & 0x7F).max()) == 0x7F:  # E4M3's NaN
            raise _damaged(name, file)
        if weight.input_scale is not None:
            _divisor(input_scale_name(name), file, weight.input_scale)
        return weight

    def tensor(self, name: str, rows: slice = ALL) -> Tensor:
        """A float tensor, or some of its rows, at the target dtype."""
        stored = self._stored[name]
        if stored.dtype not in FLOATS:
            raise InputError(f"{name} in {stored.file} is {stored.dtype}, not a float. Use the float model.")
        if rows == ALL and len(stored.shape) == 2 and math.prod(stored.shape) > 1 << 25:  # never held twice
            tensor = torch.empty(stored.shape, dtype=self.dtype)
            for chunk in row_chunks(stored.shape, 1 << 24):
                tensor[chunk] = self.tensor(name, chunk)
            return tensor
        tensor = stored.read(self.dtype, rows)
        if is_finite(tensor):
            return tensor
        if is_finite(stored.read(torch.float32, rows)):
            raise InputError(
                f"{name} has values too large for {dtype_name(self.dtype)}. Use --dtype bfloat16."
            )
        raise _damaged(name, stored.file)


def _divisor(name: str, file: Path, scale: Tensor) -> Tensor:
    if scale.numel() != 1 or not 0 < float(scale) < math.inf:
        raise InputError(
            f"{name} in {file} is {float(scale.flatten()[0])}, and a scale must be positive "
            "and finite, and one number. Quantize the original model again."
        )
    return scale


def _damaged(name: str, file: Path) -> InputError:
    return InputError(
        f"{name} in {file} holds NaN or infinite values. "
        "The checkpoint is damaged: download it again, or use an earlier save."
    )
