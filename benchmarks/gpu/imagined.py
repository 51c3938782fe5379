"""A GPU that is not there, on which a decoder can be loaded and recorded, but not run.

Its tensors are torch's meta tensors, which have no memory, and which here say that they are on a CUDA device.
So qtool makes each choice as it would on that GPU. The tests of the compiled kernels use this too.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from drawn_model import DrawnCheckpoint, DrawnModel
from torch.overrides import TorchFunctionMode

from qtool.kernels import selftest
from qtool.models.decoder import Decoder, backend_for
from qtool.numerics.weight import Weight, rounded
from qtool.spec import Scheme

H100 = 90
_CAPACITY = 8192
_DEVICE = torch.device("cuda:0")
_META = torch.device("meta")


def _properties(capability: int) -> SimpleNamespace:
    """These are an H100's, but for each generation's own shared memory."""
    shared_kib = {80: 164, 90: 228, 100: 228}.get(capability, 100)
    return SimpleNamespace(
        name=f"sm_{capability}",
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_multiprocessor=shared_kib << 10,
        shared_memory_per_block_optin=(shared_kib - 1) << 10,
        L2_cache_size=50 << 20,
    )


class _MetaAsCuda(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        def swap(value: object, old: torch.device, new: torch.device) -> object:
            return new if isinstance(value, torch.device) and value == old else value

        args = [swap(value, _DEVICE, _META) for value in args]
        kwargs = {name: swap(value, _DEVICE, _META) for name, value in (kwargs or {}).items()}
        if function == torch.Tensor.is_cuda.__get__:
            return args[0].is_meta
        if function == torch.Tensor.is_meta.__get__:
            return False
        return swap(function(*args, **kwargs), _META, _DEVICE)


def _has_verdict(module: ModuleType) -> bool:
    return vars(module).get("verdict") is selftest.verdict


@contextmanager
def gpu(capability: int = H100) -> Iterator[None]:
    """Every self-test passes on it, and this process remembers those verdicts afterwards."""
    properties = _properties(capability)
    users = [each for name, each in sys.modules.items() if name.startswith("qtool.") and _has_verdict(each)]
    with (
        ExitStack() as patches,
        patch("torch.cuda.get_device_properties", return_value=properties),
        patch("torch.cuda.get_device_name", return_value=properties.name),
        patch("torch.cuda.get_device_capability", return_value=(properties.major, properties.minor)),
        _MetaAsCuda(),
    ):
        for module in users:
            patches.enter_context(patch.object(module, "verdict", return_value=None))
        yield


class _ShapesOnly(DrawnCheckpoint):
    def draw(self, shape: tuple[int, ...], scheme: Scheme | None) -> Weight:
        if scheme is None:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        one_row = rounded(torch.ones(1, shape[1]), scheme, self.dtype)  # Rounding needs real values.
        return one_row.to(self.device)[torch.zeros(shape[0], dtype=torch.int64)]


def decoder(config: dict) -> Decoder:
    """Load a model as `qtool generate` loads one that the preset made. This belongs inside `gpu`."""
    model = DrawnModel(config, _ShapesOnly(config, _DEVICE))
    backend = backend_for(model, _DEVICE, self_contained=True)
    loaded = Decoder(model, backend, _CAPACITY, fuse_branches=True)
    if backend.fallbacks:
        raise RuntimeError(backend.fallbacks[0])
    return loaded
