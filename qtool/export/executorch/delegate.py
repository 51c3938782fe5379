"""Two ops of our own for the XNNPACK delegate. They become its ordinary nodes, so the runtime is stock.

`linear` hands over a weight's bytes as they are. ExecuTorch's own route wants a byte for each code and
several copies of the model. `part` is a slice of a tensor whose length varies, which it would not delegate.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor, register_node_visitor
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import (
    ConfigPrecisionType,
    XNNPartitionerConfig,
)
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
from executorch.backends.xnnpack.utils.xnnpack_constants import UINT64_MAX, XNN_INVALID_VALUE_ID
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import Tensor
from torch.fx import Node

from qtool.numerics.grids.integer import symmetric_zero
from qtool.numerics.packing import pack_bits
from qtool.numerics.weight import Weight

_library = torch.library.Library("qtool", "FRAGMENT")
_library.define("xnn_linear(Tensor x, int weight) -> Tensor")
_library.define("xnn_part(Tensor x, int dim, int start, int size) -> Tensor")
linear, part = torch.ops.qtool.xnn_linear.default, torch.ops.qtool.xnn_part.default
_Type = xnn.XNNDatatype


@dataclass(frozen=True, eq=False)
class Filter:
    """A weight as XNNPACK reads it. `linear` names it by its id."""

    shape: tuple[int, int]
    type: Any
    data: bytes
    scales: bytes = b""
    group: int = 0


_filters: WeakValueDictionary[int, Filter] = WeakValueDictionary()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def make_filter(weight: Weight) -> Filter:
    shape = weight.shape[0], weight.shape[1]
    if not isinstance(weight, Tensor):
        weight = replace(weight, scales=weight.scales.float().clamp(min=2.0**-100))  # it refuses a zero
    if isinstance(weight, Tensor):
        made = Filter(shape, _Type.xnn_datatype_fp32, _bytes(weight.float()))
    elif weight.scheme.bits == 8:
        made = Filter(
            shape, _Type.xnn_datatype_qcint8, _bytes(weight.codes ^ 128), _bytes(weight.scales.float())
        )
    else:
        nibbles = pack_bits(weight.codes + (8 - symmetric_zero(weight.scheme.bits)), 4).view(torch.uint8)
        data, size = _bytes(nibbles[:, : -(-shape[1] // 2)]), weight.scheme.groupsize
        kind, dtype = (
            (_Type.xnn_datatype_qbint4, torch.bfloat16)
            if size
            else (_Type.xnn_datatype_qcint4, torch.float32)
        )
        made = Filter(shape, kind, data, _bytes(weight.scales.to(dtype)), size or 0)
    _filters[id(made)] = made
    return made


@torch.library.register_fake(linear, lib=_library)
def _linear_shape(x: Tensor, weight: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], _filters[weight].shape[0])


@torch.library.register_fake(part, lib=_library)
def _part_shape(x: Tensor, dim: int, start: int, size: int) -> Tensor:
    return x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :])


def _value(graph: Any, type: Any, dims: list[int], constant: int = 0, grid: object = None) -> int:
    index = len(graph.xvalues)
    value = xnn.XNNTensorValue(type, len(dims), dims, constant, XNN_INVALID_VALUE_ID, 0, index)
    graph.xvalues.append(xnn.XValue(xnn.XNNQuantizedTensorValue(value, grid) if grid else value))
    return index


@register_node_visitor
class _Linear(NodeVisitor):
    target = "qtool.xnn_linear.default"

    def __init__(self, exported_program: Any, external_ids: Any, named_data_store: Any) -> None:
        super().__init__(exported_program, external_ids, named_data_store)
        self.named_data_store = named_data_store

    def define_node(self, node: Any, graph: Any, ids: dict[Node, int], handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, graph, ids)
        x, w, grid = ids[node.args[0]], _filters[node.args[1]], None
        if w.scales:
            dims, per_token = (
                graph.xvalues[x].xvalue_union.dims,
                xnn.PerTokenDynamicQuant(num_nonbatch_dims=1),
            )
            rounded = _value(graph, _Type.xnn_datatype_qdint8, dims, grid=per_token)
            graph.xnodes.append(xnn.XNode(xnn.XNNConvert(x, rounded, 0), handle))
            count = w.shape[0] * (w.shape[1] // w.group if w.group else 1)
            x, scales = rounded, {"scale_buffer_idx": self._store(graph, w.scales), "num_scales": count}
            grid = (
                xnn.PerChannelGroupQuant([], 0, w.group, **scales)
                if w.group
                else xnn.PerChannelQuant([], 0, **scales)
            )
        matrix = _value(graph, w.type, list(w.shape), self._store(graph, w.data), grid)
        graph.xnodes.append(
            xnn.XNode(xnn.XNNFullyConnected(x, matrix, XNN_INVALID_VALUE_ID, ids[node], 0), handle)
        )

    def _store(self, graph: Any, data: bytes) -> int:
        key = hashlib.sha256(data).hexdigest()
        self.named_data_store.add_named_data(key, data, alignment=64)
        graph.constant_data.append(xnn.ConstantDataOffset(UINT64_MAX, len(data), key))
        return len(graph.constant_data) - 1


@register_node_visitor
class _Part(NodeVisitor):
    target = "qtool.xnn_part.default"

    def define_node(self, node: Any, graph: Any, ids: dict[Node, int], handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, graph, ids)
        (x, dim, start, size), rank = node.args, node.meta["val"].dim()
        offsets, sizes = (
            [number * (axis == dim) for axis in range(rank)] for number in (start, size)
        )  # 0: all
        graph.xnodes.append(xnn.XNode(xnn.XNNStaticSlice(rank, offsets, sizes, ids[x], ids[node], 0), handle))


class _Always(XNNPartitionerConfig):
    def supported_precision_types(self) -> list[Any]:
        return [ConfigPrecisionType.FP32]

    def check_constraints(self, node: Node, program: object) -> bool:
        return True

    def get_node_and_deps(self, node: Node, program: object) -> list[Node]:
        return [node]


def partitioner() -> Any:
    """Ours have no other implementation, so a linear that was not delegated would fail the export."""
    ours = [type(name, (_Always,), {"target_name": f"{name}.default"}) for name in ("xnn_linear", "xnn_part")]
    made = XnnpackPartitioner([*ALL_PARTITIONER_CONFIGS, *ours])
    # This leaves out its passes for convolutions and images, which would take most of the export's time.
    made.delegation_spec.compile_specs.append(CompileSpec("dqlinear_partitioner", b""))
    return made
