"""Run as a script, in a process that knows only torch: probe.py FORMAT ARTIFACT CALLS RESULTS DEVICE."""

import sys
from typing import Any

import torch


def main(format: str, path: str, calls: str, results: str, device: str = "cpu") -> None:
    aoti: Any = torch._C._aoti
    index = torch.device(device).index
    if format == "pt2":
        model = aoti.AOTIModelPackageLoader(path, "model", False, 1, -1 if index is None else index)
    elif device == "cpu":
        model = aoti.AOTIModelContainerRunnerCpu(path, 1)
    else:
        model = aoti.AOTIModelContainerRunnerCuda(path, 1, device)
    with torch.accelerator.device_index(index):
        logits = [model.run(list(call))[0] for call in torch.load(calls, device, weights_only=True)]
    torch.save(torch.cat(logits).cpu(), results)


if __name__ == "__main__":
    main(*sys.argv[1:])
