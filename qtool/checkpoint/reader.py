"""Checkpoint: a lazy map from Hugging Face's names to weights, cast one tensor at a time."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from qtool.checkpoint import dequantized, gguf_floats, meta_layout, previews, stale_settings, weights
from qtool.checkpoint.adapter import Adapter, applying
from qtool.checkpoint.dequantized import Dequantization, from_codecs
from qtool.checkpoint.dequantized.tensor import Dequantized, Found
from qtool.checkpoint.shards import stem_of
from qtool.errors import InputError, option
from qtool.formats import codecs, compressed_tensors, gguf, own
from qtool.formats.compressed_tensors import KV_SCALES, input_scale_name
from qtool.formats.manifest import Manifest
from qtool.formats.stored import ALL, FLOATS, Quantized, Stored, commonest_dtype, stored_bytes
from qtool.numerics.weight import QuantizedWeight, Weight, row_chunks
from qtool.spec import Scheme
from qtool.spec.grids import FLOAT8, FP8_BLOCK, INTEGER, MXFP4
from qtool.system.output import MANIFEST, folder_of
from qtool.system.text import read_bytes

_ELEMENTS_AT_ONCE = 1 << 24
_E8M0_NAN = 255
_LARGE_MATRIX = 1 << 25  # A matrix with more elements is cast in chunks, so that it is never held twice.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_finite(tensor: Tensor) -> bool:
    """Return isfinite().all(), without making a second tensor of the same size."""
    return all(math.isfinite(bound) for bound in tensor.aminmax())


class Checkpoint(Mapping[str, Weight]):
    """A model's weights on disk. Opening one reads its config and its tensors' headers, and no weight."""

    folder: Path
    location: Path
    """What a message calls it: its folder, or the file if it is a GGUF."""
    format: str
    """The name of a quantized folder's format, or else "hf", "meta" or "gguf"."""
    config: dict[str, Any]
    manifest: Manifest | None
    """Its qtool.json, if qtool wrote it."""
    carried: dict[str, bytes] | None
    """The small files, such as the tokenizer's, if they lie inside the file of weights."""
    read_vocabulary: Callable[[], dict[str, bytes]]
    """Returns the files that `carried` lacks because they are made from a GGUF's metadata."""
    fp8_cache: bool
    """Whether it holds the scales of an FP8 cache."""
    shapes: dict[str, tuple[int, ...]]
    schemes: dict[str, Scheme]
    """The scheme of each quantized weight, by the tensor's name, which ends in `.weight`."""
    dequantization: Dequantization | None = None
    """How its floats are made, if it is stored quantized and read as floats."""
    as_stored: frozenset[str] = frozenset()
    """The tensors that are read in their own dtype, and not in `dtype`."""

    def __init__(
        self,
        path: Path,
        dtype: torch.dtype | None = None,
        params: Path | None = None,
        adapter: Path | None = None,
        rank: int = 0,
        *,
        keep_names: bool = False,
        dequantize: bool = False,
        tied: bool = False,
    ) -> None:
        """Floats are read in `dtype`, which defaults to the one that most of them are stored in.

        `params` is the params.json of a model in Meta's layout. An `adapter` is merged as weights are read.
        Where the folder has a part for each rank, `rank` says which part to read. Unless `keep_names`,
        the tensors get the names that qtool's own decoder has for them. With `keep_names` and an
        adapter, `tied` must say whether the config ties the head.

        A quantization for which qtool has no scheme is read as floats. With `dequantize`, so is any other
        that qtool did not make itself.
        """
        self.folder = folder_of(path)
        self.location = self.folder
        self.format = "hf"
        self.manifest = None
        self.carried = None
        self.read_vocabulary = dict
        self.fp8_cache = False
        self._stored: dict[str, Stored] = {}  # These are the tensors that are no part of a quantized weight.
        self._quantized: dict[str, Quantized] = {}
        self._changes: tuple[Callable[[str, Weight], Weight], ...] = ()
        if gguf.is_gguf(path):
            self._open_gguf(path, dtype, dequantize=dequantize)
        else:
            self._open_folder(path, params=params, adapter=adapter, rank=rank, keep_names=keep_names)
            is_own = bool(self.manifest and self.manifest.layers)
            self._find_quantized(dtype, keep_codes=is_own or (not dequantize and adapter is None))

        # Another tool may have folded channel scales into the weights, and keeps no record of them.
        self.quantized_elsewhere = bool(self._quantized) and not (self.manifest and self.manifest.layers)
        if dequantize and self.quantized_elsewhere:
            self._read_as_floats(from_codecs.find(self.format, self._quantized, self._stored), dtype)
        if self.dequantization:
            self.quantized_elsewhere = self.dequantization.may_be_rescaled
        self.stored_dtype = self.dequantization.dtype if self.dequantization else self._commonest_dtype()
        self.dtype = dtype or self.stored_dtype
        files = self._tensor_files() | set(self.folder.glob("consolidated.*.pth"))
        self.adapter = Adapter(adapter) if adapter else None
        if self.adapter:
            self._merge(self.adapter, keep_names=keep_names, tied=tied)
            files.add(self.adapter.file)
        self._files = sorted(files)
        self._index()

    def _open_folder(
        self, path: Path, *, params: Path | None, adapter: Path | None, rank: int, keep_names: bool
    ) -> None:
        manifest_file = self.folder / MANIFEST
        if manifest_file.is_file():
            self.manifest = Manifest.decode(read_bytes(manifest_file), manifest_file)
        if self.ranks > 1:
            path = self.folder / f"{stem_of(rank)}.safetensors.index.json"
        self.config, self._stored = weights.read(path, params, adapter, keep_names=keep_names)
        if not keep_names and meta_layout.has_meta_keys(stored.name for stored in self._stored.values()):
            self.format = "meta"

    def _open_gguf(self, path: Path, dtype: torch.dtype | None, *, dequantize: bool) -> None:
        contents = gguf.read(path)
        self.location = path
        self.format = "gguf"
        self.config = contents.config
        self.manifest = contents.manifest
        self.carried = contents.files
        self.read_vocabulary = contents.read_vocabulary
        self._stored = contents.floats
        self._quantized = contents.quantized
        if contents.off_grid:
            found = gguf_floats.find(contents, path, everything=dequantize)
            # Its vectors are in float32 whatever the model's dtype, which for these would waste memory.
            halved = {"dtype": "bfloat16"}
            self._stored, self.dequantization = dequantized.as_floats(found, halved, self._stored, dtype)
            self._quantized = {
                name: each for name, each in self._quantized.items() if name not in found.weights
            }

    def _merge(self, adapter: Adapter, *, keep_names: bool, tied: bool) -> None:
        base = applying.Base(
            path=self.location,
            config=self.config,
            manifest=self.manifest,
            floats=self._stored,
            quantized=self._quantized,
            quantized_elsewhere=self.quantized_elsewhere,
        )
        applying.check_mergeable(base, adapter)
        if keep_names:
            merged = applying.into_whole_model(base, adapter, tied=tied)
        else:
            merged = applying.into_decoder(base, adapter, self.stored_dtype)
        self.config = merged.config
        self.manifest = merged.manifest
        self._stored = merged.floats
        self._quantized = merged.quantized

    def _find_quantized(self, dtype: torch.dtype | None, *, keep_codes: bool) -> None:
        """Gather the tensors of each quantized weight, which then keeps its codes or is read as floats."""
        source = self.folder / "config.json"
        if found := dequantized.find(self.config, self._stored, source, keep_codes=keep_codes):
            self._read_as_floats(found, dtype)
        else:
            identified = codecs.identify(self.config, self.folder, packed=self._packed_tensor() is not None)
            if identified is None:
                return
            self._gather(identified)
        if stray := self._packed_tensor():
            raise InputError(
                f"{stray.name.removesuffix('_packed')} in {stray.file} is quantized, but config.json gives "
                "it no scheme. Check that config.json belongs to these weights."
            )

    def _read_as_floats(self, found: Found, dtype: torch.dtype | None) -> None:
        self._stored, self.dequantization = dequantized.as_floats(found, self.config, self._stored, dtype)
        self._quantized = {}
        self.fp8_cache = False
        self.format = found.method
        self.config = stale_settings.without_settings(self.config)

    def _gather(self, identified: codecs.Identified) -> None:
        reader, settings, source = identified
        tensors = dict(self._stored)
        self.format = reader.NAME
        self._quantized, self.fp8_cache = reader.find(settings, tensors, source)
        used = {id(tensor) for weight in self._quantized.values() for tensor in weight.tensors}
        self._stored = {name: tensor for name, tensor in tensors.items() if id(tensor) not in used}

    def _packed_tensor(self) -> Stored | None:
        """Return a weight that is not stored as floats, and that no reader has claimed, if there is one."""
        return next(filter(stale_settings.holds_codes, self._stored.values()), None)

    def _index(self) -> None:
        self.shapes = {}
        for name, tensor in self._stored.items():
            is_scalar_scale = name.endswith(KV_SCALES) and not tensor.shape
            self.shapes[name] = (1,) if is_scalar_scale else tensor.shape
        self.shapes |= {name: weight.shape for name, weight in self._quantized.items()}
        self.schemes = {name: weight.scheme for name, weight in self._quantized.items()}

    def unstacked(self, stacks: Mapping[str, Mapping[str, Sequence[int]]]) -> "Checkpoint":
        """Return a view in which each stacked module, such as Phi-3's qkv_proj, is replaced by its parts.

        `stacks` gives, for each such module, the name of each part and the rows that make it.
        """
        view = copy.copy(self)
        view._stored = _unstacked(self._stored, stacks)
        view._quantized = _unstacked(self._quantized, stacks)
        view._index()
        return view

    def rearranged(
        self, renames: Mapping[str, str], splits: Mapping[str, Mapping[str, Stored]]
    ) -> "Checkpoint":
        """Return a view in which some tensors have new names, and others are replaced by their parts.

        A tensor with no parts is left out, and it may be a quantized one.
        """
        view = copy.copy(self)
        view._stored = {}
        for name, stored in self._stored.items():
            view._stored |= splits.get(name, {renames.get(name, name): stored})
        kept = {name: weight for name, weight in self._quantized.items() if splits.get(name) != {}}
        view._quantized = {renames.get(name, name): weight for name, weight in kept.items()}
        view._index()
        return view

    def entry(self, name: str) -> Stored:
        """Return where a tensor lies that is not quantized."""
        return self._stored[name]

    def mapped(self, change: Callable[[str, Weight], Weight]) -> "Checkpoint":
        """Return a view whose items pass through `change`. Its shapes and schemes stay as they are stored."""
        view = copy.copy(self)
        view._changes = (*self._changes, change)
        return view

    @property
    def ranks(self) -> int:
        return self.manifest.tensor_parallel if self.manifest else 1

    def files(self) -> list[Path]:
        """Return the files that its tensors may come from."""
        return self._files

    def _tensor_files(self) -> set[Path]:
        files = {tensor.file for tensor in self._stored.values()}
        if self.dequantization:
            files |= {tensor.file for tensor in self.dequantization.stored_tensors}
        return files | {tensor.file for weight in self._quantized.values() for tensor in weight.tensors}

    @property
    def is_preview(self) -> bool:
        """Whether its weights are still on the Hub."""
        return any(map(previews.is_placeholder, self.files()))

    @property
    def quantized(self) -> bool:
        return bool(self.schemes) or self.fp8_cache

    @property
    def source_quantization(self) -> str | None:
        """The quantization that its floats were read from, now or by the run that wrote it."""
        if self.dequantization:
            return self.dequantization.name
        return self.manifest.source_quantization if self.manifest else None

    def _commonest_dtype(self) -> torch.dtype:
        tensors = list(self._stored.values())
        # These formats have their scales in the model's dtype.
        if self.format in (compressed_tensors.NAME, own.NAME, "mlx"):
            weights = (weight for weight in self._quantized.values() if weight.scheme.type != FP8_BLOCK)
            tensors += [weight.scales for weight in weights]
        return commonest_dtype(tensors)

    def sizes(self) -> dict[str, int]:
        """Return about how many bytes each weight takes as it is stored."""
        sizes = {}
        for name, tensor in self._stored.items():
            if isinstance(tensor, Dequantized):
                sizes[name] = round(math.prod(tensor.shape) * tensor.bytes_per_element)
            else:
                sizes[name] = stored_bytes(tensor)
        for name, weight in self._quantized.items():
            scale_dtype = FLOATS.get(weight.scales.dtype, torch.float16)
            sizes[name] = weight.scheme.bytes(weight.shape, scale_dtype.itemsize)
        return sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Weight:
        weight = self._read(name)
        for change in self._changes:
            weight = change(name, weight)
        return weight

    def chunks(self, name: str) -> Iterator[Weight]:
        """Yield a tensor's rows, some at a time. It is held whole only if its format requires that."""
        quantized = self._quantized.get(name)
        if quantized and quantized.read_rows and not self._changes:
            for rows in row_chunks(self.shapes[name], _ELEMENTS_AT_ONCE):
                yield self._checked(name, quantized.read_rows(rows))
            return
        if name in self._stored and len(self.shapes[name]) == 2 and not self._changes:
            for rows in row_chunks(self.shapes[name], _ELEMENTS_AT_ONCE):
                yield self.tensor(name, rows)
            return
        whole = self[name]
        if len(whole.shape) != 2:
            yield whole
            return
        for rows in row_chunks(whole.shape, _ELEMENTS_AT_ONCE):
            yield whole[rows]

    def _read(self, name: str) -> Weight:
        if name.endswith(KV_SCALES) and name not in self.as_stored:
            stored = self._stored[name]
            scale = stored.read(torch.float32).reshape(1)
            _check_scale(scale, name, stored.file)
            return scale
        if name not in self._quantized:
            return self.tensor(name)
        return self._checked(name, self._quantized[name].read())

    def _checked(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        file = self._quantized[name].scales.file
        if not _has_finite_scales(weight):
            raise _damaged(f"{name}_scale", file)
        if weight.grid.has_invalid_codes(weight.codes):
            raise _damaged(name, file)
        if weight.input_scale is not None:
            _check_scale(weight.input_scale, input_scale_name(name), file)
        return weight

    def tensor(self, name: str, rows: slice = ALL) -> Tensor:
        """Return a float tensor, or some of its rows, in `self.dtype`."""
        stored = self._stored[name]
        if name in self.as_stored:
            return stored.read(rows=rows)
        if stored.dtype not in FLOATS:
            raise InputError(f"{name} in {stored.file} is {stored.dtype}, not a float. Use the float model.")
        if rows == ALL and len(stored.shape) == 2 and math.prod(stored.shape) > _LARGE_MATRIX:
            tensor = torch.empty(stored.shape, dtype=self.dtype)
            for chunk in row_chunks(stored.shape, _ELEMENTS_AT_ONCE):
                tensor[chunk] = self.tensor(name, chunk)
            return tensor
        tensor = stored.read(self.dtype, rows)
        if is_finite(tensor):
            return tensor
        if is_finite(stored.read(torch.float32, rows)):
            raise InputError(
                f"{name} has values too large for {dtype_name(self.dtype)}. "
                f"Use {option('dtype', 'bfloat16')}."
            )
        raise _damaged(name, stored.file)


_Entry = TypeVar("_Entry", Stored, Quantized)


def _unstacked(
    entries: Mapping[str, _Entry], stacks: Mapping[str, Mapping[str, Sequence[int]]]
) -> dict[str, _Entry]:
    """A module with the wrong number of rows is left whole, for the check against the config to report."""
    result = dict(entries)
    for module, parts in stacks.items():
        whole = result.get(f"{module}.weight")
        total_rows = sum(len(rows) for rows in parts.values())
        if whole is not None and whole.shape[:1] == (total_rows,):
            del result[f"{module}.weight"]
            for part, rows in parts.items():
                result[f"{part}.weight"] = whole.picked(torch.tensor(rows))
    return result


def _has_finite_scales(weight: QuantizedWeight) -> bool:
    """Only a grid with scales of its own kind, such as a K-quant, may store them as anything but floats."""
    if weight.scheme.type in (INTEGER, FLOAT8) and weight.scales.dtype not in FLOATS.values():
        return False
    if weight.scheme.type == MXFP4:
        return int(weight.scales.max()) < _E8M0_NAN
    floats = [field for field in weight.stored_params() if field is not None and field.is_floating_point()]
    return all(is_finite(field.float() if field.itemsize == 1 else field) for field in floats)


def _check_scale(scale: Tensor, name: str, file: Path) -> None:
    """Refuse a static scale by which activations could not be divided."""
    if scale.numel() != 1 or not 0 < float(scale) < math.inf:
        raise InputError(
            f"{name} in {file} is {float(scale.flatten()[0])}, and a scale must be positive "
            "and finite, and one number. Quantize the original model again."
        )


def _damaged(name: str, file: Path) -> InputError:
    return InputError(
        f"{name} in {file} holds NaN or infinite values. "
        "The checkpoint is damaged: download it again, or use an earlier save."
    )
