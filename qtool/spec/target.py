"""The names of dtypes and devices. What "fast" means is decided where the machine is known."""

import re

from qtool.errors import InputError, suggestion

DTYPES = {
    "float32": "float32",
    "fp32": "float32",
    "float": "float32",
    "float16": "float16",
    "fp16": "float16",
    "half": "float16",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "fast": "fast",
    "fast16": "fast",
}
DEVICE_PATTERN = r"^(cpu|cuda(:(0|[1-9][0-9]*))?|xpu|mps|fast)$"
_DEVICES = ("cpu", "cuda", "cuda:N", "xpu", "mps", "fast")


def parse_dtype(text: str) -> str:
    """Return any spelling of a dtype as "float32", "float16", "bfloat16" or "fast"."""
    name = text.strip().lower().removeprefix("torch.")
    if name not in DTYPES:
        raise InputError(
            f"Unknown dtype '{text}'.{suggestion(name, DTYPES)} Use one of: {', '.join(DTYPES)}."
        )
    return DTYPES[name]


def parse_device(text: str) -> str:
    """Return a device as "cpu", "cuda", "cuda:N", "xpu", "mps" or "fast"."""
    name = text.strip().lower()
    if not re.match(DEVICE_PATTERN, name):
        raise InputError(f"Unknown device '{text}'. Use one of: {', '.join(_DEVICES)}.")
    return name
