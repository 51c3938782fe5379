"""Tracing the decoder, and writing the ExecuTorch program."""

from collections.abc import Collection
from pathlib import Path
from typing import cast

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass

from qtool.export.executorch import delegate, ops
from qtool.export.executorch.embedding import embedding_for
from qtool.models.config import BLOCK_EMBEDDING, EMBEDDING, DecoderConfig
from qtool.models.decoder import Decoder, SingleSequence
from qtool.models.mixers import Attention
from qtool.models.native import NativeModel
from qtool.models.packed_linear import PackedLinear
from qtool.models.structure import all_branches


def metadata(model: NativeModel, capacity: int) -> dict[str, object]:
    """Return the constant methods that ExecuTorch's runners read."""
    methods: dict[str, object] = {
        "get_max_seq_len": capacity,
        "get_max_context_len": capacity,
        "get_vocab_size": model.config.vocab_size,
        "get_n_layers": model.config.layers,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
    }
    if model.tokenizer.bos_id is not None:
        methods["get_bos_id"] = model.tokenizer.bos_id
    if model.tokenizer.stop_ids:
        methods["get_eos_ids"] = sorted(model.tokenizer.stop_ids)
    return methods


def _norm_widths(config: DecoderConfig) -> set[int]:
    widths = {config.hidden, config.block_input_width} - {0}
    for branch in all_branches(config):
        if isinstance(mixer := branch.mixer, Attention):
            widths |= {mixer.head_dim, *(norm.width for norm in (mixer.q_norm, mixer.k_norm) if norm)}
    return widths


def _module(model: NativeModel, capacity: int, split: Collection[str]) -> SingleSequence:
    backend = ops.Xnnpack()
    decoder = Decoder(
        model,
        backend,
        capacity,
        embedding=embedding_for(model.matrix(EMBEDDING)),
        block_embedding=embedding_for(model.matrix(BLOCK_EMBEDDING))
        if model.config.block_input_width
        else None,
    )
    backend.prepare(
        norm_widths=_norm_widths(model.config),
        split=[cast(PackedLinear, decoder.get_submodule(name)) for name in split],
    )
    sequence = SingleSequence(decoder)
    # The program updates the caches in place, which it may do only to the buffers of its own modules.
    sequence.kv_caches = backend.caches
    return sequence


def _trace(module: SingleSequence, capacity: int) -> torch.export.ExportedProgram:
    tokens = min(2, capacity)  # An example of one token would fix the length at 1.
    example = torch.zeros(1, tokens, dtype=torch.int64), torch.arange(tokens)
    length = torch.export.Dim("length", min=1, max=capacity) if capacity > 1 else None
    return torch.export.export(module, example, dynamic_shapes=({1: length}, {0: length}))


@torch.no_grad()
def write(model: NativeModel, capacity: int, path: Path, split: Collection[str] = ()) -> None:
    """Write a .pte. `split` names the linears whose input is split in two, as rounding.py describes."""
    # The trace only names the weights, so the module that holds them must outlive the lowering.
    module = _module(model, capacity, split)
    edge = to_edge_transform_and_lower(
        _trace(module, capacity),
        partitioner=[delegate.partitioner()],
        constant_methods=metadata(model, capacity),
    )
    program = edge.to_executorch(
        ExecutorchBackendConfig(
            memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
            sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
        )
    )
    with path.open("wb") as stream:
        program.write_to_file(stream)
