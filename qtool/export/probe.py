"""Run as a script, in a process that knows only torch: probe.py FORMAT ARTIFACT CALLS RESULTS."""

import sys
from typing import Any

import torch


def main(format: str, path: str, calls: str, results: str) -> None:
    aoti: Any = torch._C._aoti
    if format == "so":
        model = aoti.AOTIModelContainerRunnerCpu(path, 1)
    else:
        model = aoti.AOTIModelPackageLoader(path, "model", False, 1, -1)
    torch.save(
        torch.cat([model.run(list(call))[0] for call in torch.load(calls, weights_only=True)]), results
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
