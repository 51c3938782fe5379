"""Two ops of our own for the XNNPACK delegate. They become its ordinary nodes, so the runtime is stock.

`linear` hands over a weight's bytes as they are. ExecuTorch's own route wants a byte for each code and
several copies of the model. `narrow` slices a tensor whose length varies, which it would not delegate.
"""

import hashlib
import math
from dataclasses import dataclass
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

from qtool.numerics.packing import pack_bits
from qtool.numerics.weight import QuantizedWeight, Weight

_library = torch.library.Library("qtool", "FRAGMENT")
_library.define("xnn_linear(Tensor x, int weight) -> Tensor")
_library.define("xnn_narrow(Tensor x, int dim, int start, int size) -> Tensor")
linear = torch.ops.qtool.xnn_linear.default
narrow = torch.ops.qtool.xnn_narrow.default

_Datatype = xnn.XNNDatatype
_SMALLEST_SCALE = 2.0**-100  # XNNPACK refuses a scale of zero.
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Filter:
    """A weight as XNNPACK reads it, under XNNPACK's word for one. The `linear` op names it by its `id`."""

    shape: tuple[int, int]
    datatype: Any
    data: bytes
    scales: bytes = b""
    groupsize: int = 0
    """How many columns share a scale, with 0 for a whole row."""


_filters: WeakValueDictionary[int, Filter] = WeakValueDictionary()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def make_filter(weight: Weight) -> Filter:
    """Convert floats, or int4 or int8 with no negative scale.

    `linear` can find the result for as long as the caller keeps it.
    """
    if isinstance(weight, Tensor):
        rows, columns = weight.shape
        made = Filter((rows, columns), _Datatype.xnn_datatype_fp32, _bytes(weight.float()))
    else:
        made = _quantized_filter(weight)
    _filters[id(made)] = made
    return made


def _quantized_filter(weight: QuantizedWeight) -> Filter:
    rows, columns = weight.shape
    shape = (rows, columns)
    scales = weight.scales.float().clamp(min=_SMALLEST_SCALE)
    if weight.scheme.bits == 8:
        signed = weight.codes ^ 128  # This turns a code around 128 into a two's complement byte.
        return Filter(shape, _Datatype.xnn_datatype_qcint8, data=_bytes(signed), scales=_bytes(scales))

    data = _bytes(pack_bits(weight.codes, 4).view(torch.uint8)[:, : math.ceil(columns / 2)])
    if weight.scheme.groupsize is None:
        return Filter(shape, _Datatype.xnn_datatype_qcint4, data=data, scales=_bytes(scales))
    return Filter(
        shape,
        _Datatype.xnn_datatype_qbint4,
        data=data,
        scales=_bytes(scales.bfloat16()),
        groupsize=weight.scheme.groupsize,
    )


@torch.library.register_fake(linear, lib=_library)
def _linear_shape(x: Tensor, weight: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], _filters[weight].shape[0])


@torch.library.register_fake(narrow, lib=_library)
def _narrow_shape(x: Tensor, dim: int, start: int, size: int) -> Tensor:
    return x.new_empty(*x.shape[:dim], size, *x.shape[dim + 1 :])


def halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    half = x.shape[dim] // 2
    return narrow(x, dim, 0, half), narrow(x, dim, half, half)


def _add_value(
    graph: Any, datatype: Any, dims: list[int], *, constant: int = 0, quantization: object = None
) -> int:
    """Add a tensor to XNNPACK's graph, and return its id. `constant` is the index of its data."""
    value_id = len(graph.xvalues)
    value = xnn.XNNTensorValue(
        datatype=datatype,
        num_dims=len(dims),
        dims=dims,
        constant_buffer_idx=constant,
        external_id=XNN_INVALID_VALUE_ID,
        flags=0,
        id_out=value_id,
    )
    graph.xvalues.append(
        xnn.XValue(xnn.XNNQuantizedTensorValue(value, quantization) if quantization else value)
    )
    return value_id


@register_node_visitor
class _LinearVisitor(NodeVisitor):
    target = "qtool.xnn_linear.default"

    def __init__(self, exported_program: Any, external_ids: Any, named_data_store: Any) -> None:
        super().__init__(exported_program, external_ids, named_data_store)
        self.named_data_store = named_data_store

    def define_node(self, node: Any, graph: Any, ids: dict[Node, int], handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, graph, ids)
        input_node, filter_key = node.args
        input_id = ids[input_node]
        weight = _filters[filter_key]
        quantization = None
        if weight.scales:
            input_id = self._round_input(graph, input_id, handle)
            quantization = self._quantization(graph, weight)
        filter_id = _add_value(
            graph,
            weight.datatype,
            list(weight.shape),
            constant=self._store(graph, weight.data),
            quantization=quantization,
        )
        product = xnn.XNNFullyConnected(
            input1_id=input_id,
            filter_id=filter_id,
            bias_id=XNN_INVALID_VALUE_ID,
            output_id=ids[node],
            flags=0,
        )
        graph.xnodes.append(xnn.XNode(product, handle))

    def _round_input(self, graph: Any, input_id: int, handle: int) -> int:
        """Add a node that rounds each token to int8, as a quantized filter needs. Return its output."""
        rounded_id = _add_value(
            graph,
            _Datatype.xnn_datatype_qdint8,
            graph.xvalues[input_id].xvalue_union.dims,
            quantization=xnn.PerTokenDynamicQuant(num_nonbatch_dims=1),
        )
        graph.xnodes.append(xnn.XNode(xnn.XNNConvert(input_id, rounded_id, flags=0), handle))
        return rounded_id

    def _quantization(self, graph: Any, weight: Filter) -> object:
        rows, columns = weight.shape
        scales = self._store(graph, weight.scales)
        if not weight.groupsize:
            return xnn.PerChannelQuant(scale=[], channel_dim=0, scale_buffer_idx=scales, num_scales=rows)
        return xnn.PerChannelGroupQuant(
            scale=[],
            channel_dim=0,
            group_size=weight.groupsize,
            scale_buffer_idx=scales,
            num_scales=rows * (columns // weight.groupsize),
        )

    def _store(self, graph: Any, data: bytes) -> int:
        """Add constant data, which the file holds once however often it is added, and return its index."""
        key = hashlib.sha256(data).hexdigest()
        self.named_data_store.add_named_data(key, data, alignment=_ALIGNMENT)
        graph.constant_data.append(xnn.ConstantDataOffset(UINT64_MAX, len(data), key))
        return len(graph.constant_data) - 1


@register_node_visitor
class _NarrowVisitor(NodeVisitor):
    target = "qtool.xnn_narrow.default"

    def define_node(self, node: Any, graph: Any, ids: dict[Node, int], handle: int) -> None:
        self.define_nodes_tensor_inputs_outputs(node, graph, ids)
        input_node, dim, start, size = node.args
        num_dims = node.meta["val"].dim()
        offsets = [0] * num_dims
        offsets[dim] = start
        sizes = [0] * num_dims  # A size of 0 keeps a whole dimension, whatever its length.
        sizes[dim] = size
        sliced = xnn.XNNStaticSlice(
            num_dims=num_dims,
            offsets=offsets,
            sizes=sizes,
            input_id=ids[input_node],
            output_id=ids[node],
            flags=0,
        )
        graph.xnodes.append(xnn.XNode(sliced, handle))


class _AlwaysDelegated(XNNPartitionerConfig):
    def supported_precision_types(self) -> list[Any]:
        return [ConfigPrecisionType.FP32]

    def check_constraints(self, node: Node, program: object) -> bool:
        return True

    def get_node_and_deps(self, node: Node, program: object) -> list[Node]:
        return [node]


class _LinearConfig(_AlwaysDelegated):
    target_name = "xnn_linear.default"


class _NarrowConfig(_AlwaysDelegated):
    target_name = "xnn_narrow.default"


def partitioner() -> Any:
    """Our two ops have no other implementation, so one that was not delegated would fail the export."""
    made = XnnpackPartitioner([*ALL_PARTITIONER_CONFIGS, _LinearConfig, _NarrowConfig])
    # This leaves out its passes for convolutions and images, which would take most of the export's time.
    made.delegation_spec.compile_specs.append(CompileSpec("dqlinear_partitioner", b""))
    return made
