"""What the compiler makes of a short step's Triton kernels: their registers, and their order of accesses."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from qtool.kernels.gpu import launch
from tests.helpers import compile_fused
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.gpu_offline
ARRIVAL = ["store", "barrier", "atom.global.gpu.acq_rel.add.u32", "barrier"]


def kernels_that_may_begin_early():
    """Return their syntax trees, by their names in a `Launch`."""
    return {
        f"{source.stem}.{function.name}": function
        for source in Path(launch.__file__).parent.glob("*.py")
        for function in ast.parse(source.read_text()).body
        if isinstance(function, ast.FunctionDef) and function.name != "follow_previous"
        if "DEPENDENT" in [argument.arg for argument in function.args.args]
    }


def test_each_kernel_that_may_begin_early_waits_before_all_else():
    kernels = kernels_that_may_begin_early()
    assert {"attention.attend", "matmul.gemv", "matmul.read_rows"} <= set(kernels)
    for name, kernel in kernels.items():
        first_statement = kernel.body[1 if ast.get_docstring(kernel) else 0]
        assert ast.unparse(first_statement) == "follow_previous(DEPENDENT)", name


@pytest.mark.parametrize(
    "code, waits",
    [
        ("ld.param.b64 %rd1, [x];\n griddepcontrol.wait;\n ld.global.b32 %r1, [%rd1];", True),
        ("ld.shared.b32 %r1, [smem];\n griddepcontrol.wait;", True),
        ("cp.async.cg.shared.global [%r1], [%rd1], 16;\n griddepcontrol.wait;", False),
        ("ld.global.b32 %r1, [%rd1];\n griddepcontrol.wait;", False),
        ("@%p1 bra END;\n griddepcontrol.wait;", False),
        ("mov.b32 %r1, 0;\n @%p1 griddepcontrol.wait;", False),
        ("// griddepcontrol.wait;", False),
    ],
)
def test_the_reading_of_ptx_finds_a_late_or_missing_wait(code, waits):
    assert compile_fused.waits_first(f".entry kernel() {{\n{code}\n}}") == waits


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["90"],
        *(pytest.param([each, "all"], marks=pytest.mark.thorough) for each in ("80", "90", "100", "120")),
    ],
    ids=" ".join,
)
def test_a_short_steps_kernels_neither_spill_nor_read_too_early(tmp_path, arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", compile_fused.__name__, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    if "all" in arguments:
        assert {kernel["kernel"] for kernel in kernels} == set(kernels_that_may_begin_early())
    merging = set()
    for kernel in kernels:
        assert kernel["stack"] == 0 and kernel["shared"] <= 99 << 10, kernel
        assert kernel["waits_first"] == (int(arguments[0]) >= 90), kernel
        assert not kernel["overlaps_register_operands"], kernel
        steps = kernel["ordering"]
        if ARRIVAL[2] in steps and "load from L2" in steps:
            merging.add(kernel["kernel"])
            atomic = steps.index(ARRIVAL[2])
            assert steps[atomic - 2 : atomic + 2] == ARRIVAL, kernel
            assert steps.index("load from L2") > atomic, kernel
    assert merging >= {"attention.attend", "matmul.gemm"}
