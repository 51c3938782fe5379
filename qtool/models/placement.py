"""From the user's words for a device and a dtype to torch's."""

import torch

from qtool.errors import UnavailableError, option
from qtool.spec import parse_device, parse_dtype

_GPU_KINDS = ("cuda", "xpu", "mps")  # The best comes first.
_FIRST_WITH_BF16 = (8, 0)  # This is the compute capability of NVIDIA's Ampere.


def _device_count(kind: str) -> int:
    module = getattr(torch, kind)
    return module.device_count() if module.is_available() else 0


def present_devices() -> list[torch.device]:
    gpus = [torch.device(kind, index) for kind in _GPU_KINDS for index in range(_device_count(kind))]
    return [torch.device("cpu"), *gpus]


def choose_device(name: str | None) -> torch.device:
    """Return the device of this name, or for None and "fast" the best one that is present."""
    name = parse_device(name or "fast")
    if name == "fast":
        return torch.device(next((kind for kind in _GPU_KINDS if _device_count(kind)), "cpu"))
    kind, _, index = name.partition(":")
    if kind != "cpu" and int(index or 0) >= _device_count(kind):
        raise UnavailableError(
            f"There is no {name} device: torch {torch.__version__} sees {_device_count(kind)} of that kind. "
            f"Pass {option('device', 'cpu')}, or install a torch build and a driver for it."
        )
    return torch.device(name)


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype | None:
    """Return the dtype of this name. None stays None, which stands for the checkpoint's own."""
    if name is None:
        return None
    name = parse_dtype(name)
    if name != "fast":
        return getattr(torch, name)
    is_old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_BF16
    return torch.float16 if is_old_gpu or device.type == "mps" else torch.bfloat16
