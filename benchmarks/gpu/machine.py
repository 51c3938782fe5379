"""The steps that describe the machine: what it has, and how fast its memory is."""

import platform
from functools import partial

import clock
import torch
from setting import Rows, Setting, Step, find
from workers import Case

from qtool.models.placement import choose_device
from qtool.runtime import doctor

# Those of `qtool doctor`'s tools that the steps use.
TOOLS = ("torch", "triton", "C++ compiler", "Python headers", "NVRTC", "CUDA headers")


def _tool(name: str) -> dict:
    (tool,) = (each for each in doctor.tools() if each.name == name)
    return {"found": tool.found} if tool.found else {"lacks": f"needed for {tool.purpose}. {tool.remedy}"}


def _device(setting: Setting) -> dict:
    device = choose_device(str(setting.device))
    row = {"found": doctor.describe(device)}
    if setting.on_gpu:
        free_bytes, _ = torch.cuda.mem_get_info(device)
        row["free GiB"] = free_bytes / 2**30
    return row


def machine(setting: Setting) -> Step:
    cases = [Case({"name": "Python"}, lambda: {"found": platform.python_version()})]
    cases += [Case({"name": name}, partial(_tool, name)) for name in TOOLS]
    return Step([*cases, Case({"name": "device"}, partial(_device, setting))])


def _reading(setting: Setting) -> dict:
    data = torch.ones(1 << (16 if setting.tiny else 28), device=setting.device)
    data.sum()
    return {"GB/s": data.nbytes / clock.microseconds([data.sum], setting.device) / 1e3}


def _peak(setting: Setting) -> dict:
    properties = torch.cuda.get_device_properties(setting.device)
    transfers_a_second = 2 * properties.memory_clock_rate * 1e3
    return {"GB/s": transfers_a_second * properties.memory_bus_width / 8 / 1e9}


def bandwidth(setting: Setting) -> Step:
    cases = [Case({"case": "reading"}, partial(_reading, setting))]
    if setting.on_gpu:
        cases.append(Case({"case": "peak, by the memory's clock"}, partial(_peak, setting)))
    return Step(cases, case_seconds=20)


def share_of_bandwidth(row: dict, rows: Rows) -> dict:
    """Compare a row with the speed at which torch sums 1 GiB."""
    reading = find(rows, "bandwidth", case="reading")
    return {"of bandwidth": row["GB/s"] / reading["GB/s"]} if reading and "GB/s" in row else {}
