"""Gives torch's own ops their right results on the pretend GPU, by computing them on the CPU.

Each op still runs in torch's CUDA code too, which checks its arguments and calls the runtime. Nothing is
computed during a capture, or by a graph. New tensors hold zeros, so those are what qtool's kernels "give".
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from qtool.export.aoti import compilation

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
# These do all of their work on the host, or through the runtime's copies.
_WITHOUT_KERNEL = (aten._local_scalar_dense, aten.set_, aten.resize_, aten.record_stream, aten.is_pinned)


def _is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _names_gpu(value):
    return isinstance(value, torch.device) and value.type == "cuda"


def _host_view(tensor):
    """Return a CPU tensor that shares this one's memory."""
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    host_storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype)
    return view.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _needs_values(op):
    """Tell whether torch's CUDA code would read a result of its kernels, or call cuSOLVER."""
    reads_back = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
    return bool(reads_back) or any(word in op.name() for word in ("linalg", "cholesky", "index_put"))


def _written(op, args, kwargs):
    """Return the arguments that an op writes to."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return tree_leaves([given[name] for name in names if given.get(name) is not None])


def _compute(op, args, kwargs, *, copied=()):
    """Run an op on the CPU. Those of its tensors that are in `copied` are replaced by their copies."""

    def on_host(value):
        if id(value) in copied:
            return copied[id(value)]
        if isinstance(value, torch.Generator):
            return None
        if _names_gpu(value):
            return torch.device("cpu")
        return _host_view(value) if _is_on_gpu(value) else value

    args, kwargs = tree_map(on_host, (args, kwargs))
    if op._overloadname == "dtype" and op.overloadpacket in (aten.mm, aten.bmm, aten.addmm):
        *factors, dtype = args  # Only CUDA has these products, whose results are wider than their factors.
        return op.overloadpacket(*(factor.to(dtype) for factor in factors), **kwargs)
    return op(*args, **kwargs)


def _store(target, values):
    if _is_on_gpu(target):
        _host_view(target).copy_(values)
    elif isinstance(target, torch.Tensor):
        target.copy_(values)


def _upload(values):
    if not isinstance(values, torch.Tensor):
        return values
    tensor = torch.empty_like(values, device="cuda")
    _store(tensor, values)
    return tensor


def _zeroed(result):
    for tensor in filter(_is_on_gpu, tree_leaves(result)):
        _host_view(tensor).zero_()
    return result


def _run(op, args, kwargs):
    if op.overloadpacket in _ALLOCATIONS:
        return _zeroed(op(*args, **kwargs))
    written = _written(op, args, kwargs)
    copies = {id(each): (_host_view(each) if each.is_cuda else each).clone() for each in written}
    try:
        expected = _compute(op, args, kwargs, copied=copies)
    except NotImplementedError:  # Only CUDA has this op.
        return _zeroed(op(*args, **kwargs))
    if _needs_values(op):
        originals = {id(copies[id(each)]): each for each in written}
        result = tree_map(
            lambda each: originals[id(each)] if id(each) in originals else _upload(each), expected
        )
    else:
        result = op(*args, **kwargs)
        if not written:
            tree_map(_store, result, expected)
    for tensor in written:
        _store(tensor, copies[id(tensor)])
    return result


class _HostArithmetic(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if types or not any(_is_on_gpu(leaf) or _names_gpu(leaf) for leaf in leaves):
            return op(*args, **kwargs)
        # Under inference mode, ops such as `linear` arrive whole.
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        changes_view = op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default
        if changes_view or op.overloadpacket in _WITHOUT_KERNEL or torch.cuda.is_current_stream_capturing():
            return op(*args, **kwargs)
        return _run(op, args, kwargs)


def _without_host_arithmetic(function):
    def call(*arguments, **keywords):
        with _disable_current_modes():
            return function(*arguments, **keywords)

    return call


def begin():
    """This lasts as long as the calling thread."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN has a copy of the real runtime inside it.
    torch.backends.cuda.enable_mem_efficient_sdp(False)  # The CPU lacks that op, so it would give zeros.
    # torch's compiler traces on tensors that have no memory.
    compilation.compile_module = _without_host_arithmetic(compilation.compile_module)
    _HostArithmetic().__enter__()
