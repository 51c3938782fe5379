"""From the user's words for a device and a dtype to torch's."""

import torch

from qtool.errors import UnavailableError
from qtool.spec import parse_device, parse_dtype

_GPUS = ("cuda", "xpu", "mps")  # best first


def _count(kind: str) -> int:
    module = getattr(torch, kind)
    return module.device_count() if module.is_available() else 0


def present_devices() -> list[torch.device]:
    gpus = (torch.device(kind, index) for kind in _GPUS for index in range(_count(kind)))
    return [torch.device("cpu"), *gpus]


def choose_device(name: str | None) -> torch.device:
    """The device of this name; for None or "fast", the best one present."""
    name = parse_device(name or "fast")
    if name == "fast":
        return torch.device(next((kind for kind in _GPUS if _count(kind)), "cpu"))
    kind, _, index = name.partition(":")
    if kind != "cpu" and int(index or 0) >= _count(kind):
        raise UnavailableError(
            f"There is no {name} device: torch {torch.__version__} sees {_count(kind)} of that kind. "
            "Pass --device cpu, or install a torch build and a driver for it."
        )
    return torch.device(name)


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype | None:
    """The dtype of this name; None stands for the checkpoint's own."""
    if name is None:
        return None
    if (name := parse_dtype(name)) != "fast":
        return getattr(torch, name)
    old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if old_gpu or device.type == "mps" else torch.bfloat16
