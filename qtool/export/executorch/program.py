"""Tracing the decoder, and writing the program."""

from collections.abc import Collection
from pathlib import Path

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass

from qtool.export.executorch import delegate, ops
from qtool.models.config import EMBEDDING
from qtool.models.decoder import Decoder, SingleSequence
from qtool.models.pretrained import Pretrained


def metadata(model: Pretrained, capacity: int) -> dict[str, object]:
    """The constant methods that ExecuTorch's runners read."""
    tokenizer = model.tokenizer
    return {
        "get_max_seq_len": capacity,
        "get_max_context_len": capacity,
        "get_vocab_size": model.config.vocab_size,
        "get_n_layers": model.config.layers,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        **({} if tokenizer.bos_id is None else {"get_bos_id": tokenizer.bos_id}),
        **({"get_eos_ids": sorted(tokenizer.stop_ids)} if tokenizer.stop_ids else {}),
    }


def _trace(
    model: Pretrained, capacity: int, split: Collection[str]
) -> tuple[torch.export.ExportedProgram, Decoder]:
    backend = ops.Xnnpack()
    decoder = Decoder(model, backend, capacity, embedding=ops.Embedding(model.matrix(EMBEDDING)))
    backend.prepare([model.config.hidden, model.config.head_dim], [decoder.get_submodule(n) for n in split])
    example = torch.zeros(1, min(2, capacity), dtype=torch.int64), torch.arange(min(2, capacity))
    length = torch.export.Dim("length", min=1, max=capacity) if capacity > 1 else None
    sequence = SingleSequence(decoder)
    # The program updates the caches in place, which it may do only to the buffers of its own modules.
    sequence.kv_caches = torch.nn.ModuleList(state[0] for state in sequence.cache.states if state)
    return torch.export.export(sequence, example, dynamic_shapes=({1: length}, {0: length})), decoder


@torch.no_grad()
def write(model: Pretrained, capacity: int, path: Path, split: Collection[str] = ()) -> None:
    traced, _owner_of_the_weights = _trace(model, capacity, split)
    edge = to_edge_transform_and_lower(
        traced,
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
