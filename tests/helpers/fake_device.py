"""A device that computes on the CPU, but has a GPU's rules: its own memory, which can run out, and no mixing.

It goes by the name "meta", the only other device that a CPU build of torch can make tensors for.
"""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
_MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")


def with_tf32_operands(op, args):
    """Cuts the last 13 bits off, which is the worse of the two ways in which cuBLAS may round."""
    if op.overloadpacket.__name__ not in _PRODUCTS or args[-1].dtype != torch.float32:
        return args
    return (*args[:-2], *((each.view(torch.int32) & -(1 << 13)).view(torch.float32) for each in args[-2:]))


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        made.values_ = values
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError("used after its device has gone")

    def tolist(self):
        return self.cpu().tolist()


class Memory(TorchDispatchMode):
    """`refuses(op, bytes)` says whether an allocation fails. `waits` counts the values that the host read.

    `launches` counts the ops that compute. Like a tensor core, the device rounds the operands of a float32
    product while torch allows TF32, and `rounded` counts each op that it then ran.
    """

    def __init__(self, refuses):
        super().__init__()
        self.refuses, self.used, self.peak, self.waits, self._live = refuses, 0, 0, 0, set()
        self.launches = 0
        self.rounded = Counter()

    def _free(self, identity, size):
        self._live.remove(identity)
        self.used -= size

    def _adopt(self, op, values):
        storage = values.untyped_storage()
        if storage._cdata not in self._live:
            if self.refuses(op, storage.nbytes()):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self._live.add(storage._cdata)
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        return OnDevice(values)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        held = {id(each.values_): each for each in tensors if isinstance(each, OnDevice)}
        if held and op not in _MAY_MIX:
            assert all(isinstance(each, OnDevice) or each.dim() == 0 for each in tensors), (
                f"{op} mixes devices"
            )
        elif held and op is not aten.copy_.default:
            assert isinstance(args[0], OnDevice), f"{op} indexes the host from the device"
        stays = bool(held) and not (op is aten.copy_.default and not isinstance(args[0], OnDevice))
        if target := kwargs.get("device"):
            stays, kwargs["device"] = target == DEVICE, torch.device("cpu")
        self.waits += bool(held) and (not stays or op is aten._local_scalar_dense.default)
        args, kwargs = tree_map_only(OnDevice, lambda each: each.values_, (args, kwargs))
        self.launches += stays and not op.is_view and "empty" not in op.__name__
        if held and torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.rounded[op.overloadpacket.__name__] += 1
            args = with_tf32_operands(op, args)
        result = op(*args, **kwargs)
        if not stays:
            return result

        def wrap(each):
            if not isinstance(each, torch.Tensor):
                return each
            return held[id(each)] if id(each) in held and not op.is_view else self._adopt(op, each)

        return tree_map(wrap, result)


class _Literals(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.tensor and (device := kwargs.pop("device", None)):
            return function(*args, **kwargs).to(device)
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        return function(*args, **kwargs)


@contextmanager
def present(refuses=lambda op, size: False):
    """Inference mode is left off, since under it the dispatcher hands over whole ops, such as `to`."""
    inference = torch.inference_mode.__enter__, torch.inference_mode.__exit__
    torch.inference_mode.__enter__ = torch.inference_mode.__exit__ = lambda *arguments: None
    try:
        with _Literals(), Memory(refuses) as memory:
            yield memory
    finally:
        torch.inference_mode.__enter__, torch.inference_mode.__exit__ = inference
