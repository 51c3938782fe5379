"""Checks that an output folder has lost no tensor and no file of its source.

Both sides are judged by the headers of their own files, and not by the outline from which the folder was
written. A tensor is accounted for in one of these ways:

- The folder has it under the same name, as floats or as the parts of a quantized weight.
- It is a part of a quantized weight, such as its scales, and the folder has that weight.
- It is a tied head, and the folder has the embedding, or the other way round.
- It is a part of a weight that transformers joins as it loads, and the folder has that weight.
- It holds experts, and the same block of the folder has as many weights in experts under other names.
"""

import filecmp
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from qtool.checkpoint import discovery
from qtool.checkpoint.headers import read_header
from qtool.checkpoint.streaming import as_bytes, first_axis_chunks
from qtool.errors import CheckError
from qtool.formats import mlx
from qtool.formats.stored import FLOATS, Stored
from qtool.hub.extras import UNUSED_TENSORS
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.pretrained import Pretrained

# A quantized weight MODULE.weight is stored as tensors whose names are MODULE and one of these.
_PART_OF_WEIGHT = re.compile(
    r"\.(weight[._]\w+(\.\w+)?|qweight|qzeros|scales?|scale_inv|g_idx|SCB"
    r"|biases|global_scale|input_(global_)?scale|input_zero_point|pre_quant_scale)$"
)
_PART_OF_FUSED_EXPERTS = re.compile(r"(?<=proj)_(blocks|scales|scale|scale_inv)$")
# These belong to a way of rounding the cache, and not to the model.
_CACHE_SCALE = re.compile(r"\.(k|v|q|kv|prob)_scale$")
_BLOCK = re.compile(r".*?\.\d+\.")
_ONE_EXPERT = re.compile(r"\.\d+\..*\.\d+\.")  # Such a name has a block's number, and then an expert's.
_CODES_IN_PACKED_BYTE = 2


def check_complete(source: Pretrained, folder: Path) -> None:
    """Refuse a folder that lacks any of the source, or in which what is only passed on has changed."""
    given = source.source_tensors()
    if dequantization := source.checkpoint.dequantization:  # Its quantizer's own state goes nowhere.
        dropped = {stored.name for stored in dequantization.dropped}
        given = {name: stored for name, stored in given.items() if stored.name not in dropped}
    written = discovery.find_tensors(folder)
    if (folder / UNUSED_TENSORS).is_file():
        written = read_header(folder / UNUSED_TENSORS) | written
    _check_tensors(source, given, written)
    passed_on = [*map(source.saved_name, source.outline.copied), *source.unused_tensors()]
    for name in passed_on:
        if name in given and name in written and not _is_copy(given[name], written[name]):
            raise _failure(f"The tensor {name} differs from the source's")
    _check_files(source, folder)


def _check_tensors(source: Pretrained, given: Mapping[str, Stored], written: Mapping[str, Stored]) -> None:
    given_weights = _weight_counts(given)
    if source.checkpoint.format == mlx.NAME:  # Its headers do not show how many codes a word holds.
        shapes = source.checkpoint.shapes
        given_weights |= {name: math.prod(shapes[name]) for name in given_weights.keys() & shapes.keys()}
    written_weights = _weight_counts(written)
    for name, joined in source.joined_weights().items():
        if name in written_weights:
            del written_weights[name]
            written_weights |= {part: given_weights.get(part, 0) for part in joined.parts}
    tied_pair = {f"{source.saved_name(module)}.weight" for module in (EMBEDDING, HEAD)}
    absent = [name for name in given_weights if name not in written_weights]
    if source.confirm_tied() and tied_pair & written_weights.keys():
        absent = [name for name in absent if name not in tied_pair]
    adapter = source.checkpoint.adapter
    if adapter and adapter.settings.config.layer_replication:  # It may leave out some of the blocks.
        absent = [name for name in absent if not re.match(r"model\.layers\.", name)]

    new = [name for name in written_weights if name not in given_weights]
    absent_by_block = _count_by_block(absent, given_weights)
    new_by_block = _count_by_block(filter(_ONE_EXPERT.search, new), written_weights)
    fused_by_block = _count_by_block(new, written_weights)
    for name in absent:
        block = _block_of(name)
        replacements = fused_by_block if _ONE_EXPERT.search(name) else new_by_block
        if block not in replacements or replacements[block] != absent_by_block[block]:
            raise _failure(f"The output lacks the source's tensor {name}")


def _weight_name(name: str) -> str:
    """Return the name of the float tensor that a stored tensor is, or is a part of."""
    return _PART_OF_WEIGHT.sub(".weight", _PART_OF_FUSED_EXPERTS.sub("", name))


def _weight_counts(tensors: Mapping[str, Stored]) -> dict[str, int]:
    """Return how many numbers each tensor holds, with the parts of a quantized weight taken as one tensor."""
    parts_by_weight: dict[str, dict[str, Stored]] = {}
    for name, stored in tensors.items():
        if not _CACHE_SCALE.search(name):
            parts_by_weight.setdefault(_weight_name(name), {})[name] = stored
    counts: dict[str, int] = {}
    for weight, parts in parts_by_weight.items():
        if all(stored.dtype in FLOATS for stored in parts.values()):
            # Without codes nothing is quantized, and a name only happens to look like a part's.
            counts |= {name: math.prod(stored.shape) for name, stored in parts.items()}
        else:
            counts[weight] = _count_codes(weight, parts)
    return counts


def _count_codes(weight: str, parts: Mapping[str, Stored]) -> int:
    module = weight.removesuffix(".weight")
    if f"{weight}_shape" in parts:  # compressed-tensors records the shape of packed codes.
        return math.prod(parts[f"{weight}_shape"].read().tolist())
    if f"{module}.qweight" in parts:  # GPTQ has an index for each column, and AWQ a row of codes.
        columns = parts.get(f"{module}.g_idx", parts[f"{module}.qweight"]).shape[0]
        return columns * parts[f"{module}.scales"].shape[-1]
    codes = max(parts.values(), key=lambda stored: (stored.dtype not in FLOATS, math.prod(stored.shape)))
    # The other formats put two codes of four bits in each unsigned byte, and one of eight bits in any other.
    is_packed = codes.dtype == "U8" and len(parts) > 1
    return math.prod(codes.shape) * (_CODES_IN_PACKED_BYTE if is_packed else 1)


def _block_of(name: str) -> str:
    """Return a name up to its first number, or all of it if it has none."""
    block = _BLOCK.match(name)
    return block[0] if block else name


def _count_by_block(names: Iterable[str], counts: Mapping[str, int]) -> Counter[str]:
    total: Counter[str] = Counter()
    for name in names:
        total[_block_of(name)] += counts[name]
    return total


def _is_copy(given: Stored, written: Stored) -> bool:
    """Compare two tensors bit for bit, once the source's floats are cast to the output's dtype."""
    if given.dtype not in FLOATS and written.dtype in FLOATS:  # The source's codes were turned into floats.
        return True
    if given.shape != written.shape:
        return False
    for rows in first_axis_chunks(given.shape):
        found = written.read(rows=rows)
        expected = given.read(found.dtype, rows)
        if not torch.equal(as_bytes(expected), as_bytes(found)):
            return False
    return True


def _check_files(source: Pretrained, folder: Path) -> None:
    copied = source.extra_files.copied
    for name in [*source.source_tokenizer_files, *copied]:
        if not (folder / name).is_file():
            raise _failure(f"The output lacks the source's file {name}")
    for name, file in copied.items():
        was_edited_since = file.stat().st_mtime_ns > (folder / name).stat().st_mtime_ns
        if not was_edited_since and not filecmp.cmp(file, folder / name, shallow=False):
            raise _failure(f"The file {name} differs from the source's")


def _failure(finding: str) -> CheckError:
    return CheckError(
        f"{finding}, so the output was not kept. If the source changed during the run, run it again. "
        "Otherwise this is a fault in qtool: please report it, with the model's config.json."
    )
