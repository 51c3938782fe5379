"""The command `doctor`."""

from dataclasses import asdict

from qtool.cli.console import console, table
from qtool.cli.options import Device
from qtool.system.progress import counted


def doctor(device: Device = None) -> None:
    """Show the compilers, devices and extras, and try each kernel against the reference.

    Examples:
      qtool doctor
      qtool doctor --device cpu --json
    """
    from qtool.runtime import doctor as health

    tools, devices = health.tools(), health.devices(device)
    kernels: list[health.KernelState] = []
    for each in counted(console.progress, "Trying kernels", devices):
        kernels += health.kernels(each)
    names = {str(each): health.describe(each) for each in devices}
    facts = [(tool.name, tool.found or f"absent; needed for {tool.purpose}. {tool.remedy}") for tool in tools]
    rows = [(k.device, k.kernel, k.case, k.state, k.reason or "") for k in kernels]
    console.result(
        {"tools": list(map(asdict, tools)), "devices": names, "kernels": list(map(asdict, kernels))},
        table([*facts, *names.items()])
        + "\n\n"
        + table([("DEVICE", "KERNEL", "CASE", "STATE", "REASON"), *rows]),
    )
