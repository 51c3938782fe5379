"""Compiles the kernels of GPTQ's loops for some grids, and prints what each takes.

    python -m tests.helpers.compile_gptq CAPABILITY|AMD_ARCHITECTURE GRID...

It is a script because Triton cannot both interpret and compile in one process.
"""

import json
import sys

import torch

from qtool.kernels.gpu.launch import recording
from qtool.numerics.grids import grid_of
from qtool.quantize.methods import loops
from qtool.spec import Scheme

_FIXED = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "nvfp4", "mxfp4", "fp8_block")
GRIDS_TO_TRY = {
    "int4-g32": grid_of(Scheme(bits=4, groupsize=32), torch.bfloat16, signed_scales=True),
    "int4-g128": grid_of(Scheme(bits=4, groupsize=128), torch.float16),
    "int2-zeros": grid_of(Scheme(bits=2, groupsize=64, symmetric=False), torch.float16),
    "int8-g32": grid_of(Scheme(bits=8, groupsize=32), torch.float16),
    "int8-rows": grid_of(Scheme(bits=8, groupsize=None), torch.float32),
    "fp8-g32": grid_of(Scheme(bits=8, groupsize=32, type="fp"), torch.bfloat16),
    "affine4": grid_of(Scheme(bits=4, groupsize=64, type="affine"), torch.bfloat16),
    **{name: grid_of(Scheme.on(name), torch.float16) for name in _FIXED},
}


def main(target, *names):
    from tests.helpers.compile_gpu import facts

    with recording() as launches:
        for name in names:
            loops._test_results(loops.KERNELS, GRIDS_TO_TRY[name], torch.device("cpu"))
    for launch in {launch.compilation_key(): launch for launch in launches}.values():
        if target.isdecimal():
            found = facts(launch, int(target))
            print(json.dumps({key: found[key] for key in ("kernel", "registers", "stack", "shared")}))
        else:
            compiled = launch.compile_triton("hip", target, 64)
            print(json.dumps({"kernel": launch.kernel, "shared": compiled.metadata.shared}))


if __name__ == "__main__":
    main(*sys.argv[1:])
