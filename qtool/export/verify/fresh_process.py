"""A script that runs an artifact as a program without qtool would, and saves its logits.

python fresh_process.py FORMAT ARTIFACT CALLS_FILE LOGITS_FILE DEVICE
"""

import sys
from typing import Any

import torch
from torch import Tensor


def run_pte(path: str, calls: list[Any]) -> list[Tensor]:
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    forward = program.load_method("forward")
    return [forward.execute(call)[0] for call in calls]


def run_aoti(format: str, path: str, calls: list[Any], device: str) -> list[Tensor]:
    aoti: Any = torch._C._aoti
    concurrent_runs = 1
    index = torch.device(device).index
    if format == "pt2":
        single_threaded = False
        device_index = -1 if index is None else index
        model = aoti.AOTIModelPackageLoader(path, "model", single_threaded, concurrent_runs, device_index)
    elif device == "cpu":
        model = aoti.AOTIModelContainerRunnerCpu(path, concurrent_runs)
    else:
        model = aoti.AOTIModelContainerRunnerCuda(path, concurrent_runs, device)
    with torch.accelerator.device_index(index):
        return [model.run([tensor.to(device) for tensor in call])[0] for call in calls]


def main(format: str, path: str, calls_file: str, logits_file: str, device: str) -> None:
    calls = torch.load(calls_file, weights_only=True)
    logits = run_pte(path, calls) if format == "pte" else run_aoti(format, path, calls, device)
    torch.save(torch.cat(logits).cpu(), logits_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
