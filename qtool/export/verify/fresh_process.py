"""A script for a process that knows no qtool: fresh_process.py FORMAT ARTIFACT CALLS RESULTS DEVICE."""

import sys
from typing import Any

import torch


def run_pte(path: str, calls: list[Any]) -> list[torch.Tensor]:
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    forward = program.load_method("forward")
    return [forward.execute(call)[0] for call in calls]


def main(format: str, path: str, calls: str, results: str, device: str = "cpu") -> None:
    if format == "pte":
        return torch.save(torch.cat(run_pte(path, torch.load(calls, weights_only=True))), results)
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
