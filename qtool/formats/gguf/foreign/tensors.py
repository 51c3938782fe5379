"""A `Place` for each of the tensors of another tool's GGUF."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from qtool.formats.gguf.foreign import names, rope
from qtool.formats.gguf.foreign.settings import lacking
from qtool.formats.gguf.header import Entry, Header
from qtool.formats.gguf.place import Place, ValueHeads
from qtool.formats.gguf.types import tensor_bytes

log = logging.getLogger(__name__)

_NAME = re.compile(
    r"(?:blk\.(?P<block>\d+)\.)?(?P<leaf>(?P<stem>.*?)(?P<suffix>\.weight|\.bias)?)", re.DOTALL
)
_META_ROWS = ("llama", "mistral", "mixtral", "ministral3", "smollm3", "granite", "granitemoe")
_NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
_CONVOLUTIONS = ("ssm_conv1d", "shortconv.conv")


def unfused(header: Header, config: Mapping[str, Any]) -> Header:
    """Return the header as if the converter had not fused linears that read the same input."""
    entries = dict(header.entries)
    for name, entry in header.entries.items():
        found = _NAME.fullmatch(name)
        assert found is not None
        block = f"blk.{found['block']}"
        if not found["suffix"]:
            continue
        if found["stem"] == "ffn_gate_up_exps" and len(entry.shape) == 3:
            rows = _halves(entry.shape[1], "ffn_gate_exps", "ffn_up_exps")
        elif found["stem"] == "ssm_beta_alpha":
            rows = _halves(entry.shape[0], "ssm_beta", "ssm_alpha")
        elif found["stem"] == "attn_qkv_gate" and "linear_num_value_heads" in config:
            values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
            rows = {"attn_qkv": entry.shape[0] - values, "attn_gate": values}
        elif found["stem"] == "attn_qkv" and _is_fused_attention(header, config, block):
            keys = config["num_key_value_heads"] * config["head_dim"]
            rows = {"attn_q": entry.shape[0] - 2 * keys, "attn_k": keys, "attn_v": keys}
        else:
            continue
        parts = {f"{block}.{stem}{found['suffix']}": part for stem, part in _cut(entry, rows)}
        if min(rows.values()) <= 0 or parts.keys() & entries.keys():
            raise lacking(header, f"the tensor {name}")
        del entries[name]
        entries |= parts
        if scale := entries.pop(f"{block}.{found['stem']}.scale", None):
            entries |= {f"{block}.{stem}.scale": scale for stem in rows}
    return replace(header, entries=entries)


def _halves(rows: int, first: str, second: str) -> dict[str, int]:
    return {first: rows // 2, second: rows - rows // 2}


def _is_fused_attention(header: Header, config: Mapping[str, Any], block: str) -> bool:
    """Phi's checkpoints are fused too, and DeltaNet has a tensor of the same name."""
    return config["model_type"] != "phi3" and f"{block}.ssm_a" not in header.entries


def _cut(entry: Entry, rows: Mapping[str, int]) -> Iterator[tuple[str, Entry]]:
    """Yield runs of a tensor's rows, or of each of its experts' rows."""
    has_experts = len(entry.shape) == 3
    experts = entry.shape[:1] if has_experts else ()
    shape = entry.shape[len(experts) :]
    start = entry.start
    for stem, count in rows.items():
        part = (count, *shape[1:])
        yield (
            stem,
            replace(entry, shape=(*experts, *part), start=start, stride=tensor_bytes(entry.kind, shape)),
        )
        start += tensor_bytes(entry.kind, part)


def find_places(header: Header, config: Mapping[str, Any]) -> dict[str, Place]:
    """Return each tensor's place by the decoder's name for it. No place has a scheme yet."""
    family = config["model_type"]
    places = {}
    drafts = set()
    for name, entry in header.entries.items():
        found = _NAME.fullmatch(name)
        assert found is not None
        block = None if found["block"] is None else int(found["block"])
        if block is not None and config["num_hidden_layers"] <= block < _all_blocks(header):
            drafts.add(block)
            continue
        if name in rope.TENSORS or _is_scale_of_nvfp4(header, name):
            continue
        own_name = _own_name(family, block, found)
        if own_name is None or (block or 0) >= config["num_hidden_layers"]:
            raise lacking(header, f"the tensor {name}")
        if "{}" in own_name:
            experts, *shape = entry.shape
            for expert in range(experts):
                place = Place(name, entry.kind, tuple(shape), experts=experts, expert=expert)
                places[own_name.format(expert)] = place
        else:
            places[own_name] = _place(name, entry, found["stem"], config)
    if drafts:
        log.info("The layers of %s that only draft further tokens are left out.", header.path.name)
    return places


def _all_blocks(header: Header) -> int:
    return int(header.metadata[f"{header.metadata['general.architecture']}.block_count"])


def _is_scale_of_nvfp4(header: Header, name: str) -> bool:
    """The weight's own place has its global scale. llama.cpp on a CPU does not use the input's."""
    module, _, kind = name.rpartition(".")
    weight = header.entries.get(f"{module}.weight")
    if kind == "input_scale":
        return True
    return kind == "scale" and weight is not None and weight.kind == "NVFP4"


def _own_name(family: str, block: int | None, found: re.Match[str]) -> str | None:
    if block is None:
        modules = names.OUTSIDE_BLOCKS | names.OWN_OUTSIDE_BLOCKS.get(family, {})
        module = modules.get(found["stem"])
        return f"{module}.weight" if module and found["suffix"] == ".weight" else None
    if found["leaf"] in names.OWN_TENSORS.get(family, ()):
        return f"model.layers.{block}.{names.WITHOUT_SUFFIX[found['leaf']]}"
    module = names.IN_BLOCKS[family].get(found["stem"])
    return f"model.layers.{block}.{module}{found['suffix']}" if module and found["suffix"] else None


def _place(name: str, entry: Entry, stem: str, config: Mapping[str, Any]) -> Place:
    family = config["model_type"]
    place = Place(name, entry.kind, entry.shape)
    if stem in _CONVOLUTIONS:
        place = replace(place, shape=(entry.shape[0], 1, *entry.shape[1:]))
    if stem == "ffn_gate_inp_shexp" and len(entry.shape) == 1:
        place = replace(place, shape=(1, *entry.shape))
    if stem in ("attn_q", "attn_k") and family in _META_ROWS:
        return replace(place, head_dim=config["head_dim"])
    if stem.endswith("norm") and stem != "ssm_norm" and family in _NORMS_PLUS_ONE:
        return replace(place, offset=1.0)
    if "linear_num_value_heads" in config:
        return _in_delta_net(place, stem, config)
    return place


def _in_delta_net(place: Place, stem: str, config: Mapping[str, Any]) -> Place:
    place = replace(place, negated_exp=stem == "ssm_a")
    heads = ValueHeads(keys=config["linear_num_key_heads"], values=config["linear_num_value_heads"])
    if heads.keys in (1, heads.values):
        return place
    if stem in ("attn_qkv", "ssm_conv1d"):
        return replace(place, row_heads=replace(heads, start=2 * heads.keys * config["linear_key_head_dim"]))
    if stem in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return replace(place, row_heads=heads)
    return replace(place, column_heads=heads) if stem == "ssm_out" else place
