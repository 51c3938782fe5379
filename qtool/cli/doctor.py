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
    from qtool.runtime import doctor as checks

    tools = checks.tools()
    devices = checks.devices(device)
    kernels: list[checks.KernelState] = []
    for each in counted(console.progress, "Trying kernels", devices):
        kernels += checks.kernels(each)
    descriptions = {str(each): checks.describe(each) for each in devices}

    machine_rows = [
        (tool.name, tool.found or f"absent; needed for {tool.purpose}. {tool.remedy}") for tool in tools
    ]
    machine_rows += descriptions.items()
    kernel_rows = [("DEVICE", "KERNEL", "CASE", "STATE", "REASON")]
    kernel_rows += [(each.device, each.kernel, each.case, each.state, each.reason or "") for each in kernels]
    fields = {
        "tools": [asdict(tool) for tool in tools],
        "devices": descriptions,
        "kernels": [asdict(kernel) for kernel in kernels],
    }
    console.result(fields, f"{table(machine_rows)}\n\n{table(kernel_rows)}")
