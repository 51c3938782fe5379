"""The consumers' table, held against the code with which vLLM chooses a scheme and a kernel.

QTOOL_TEST_VLLM_SOURCE names a folder that `pip install --no-deps --target FOLDER vllm` has filled.
"""

import itertools
import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from qtool.formats.codecs import CODECS
from qtool.formats.consumers import CONSUMERS
from qtool.spec import Scheme
from tests.helpers.paths import OTHERS

SOURCE = os.environ.get("QTOOL_TEST_VLLM_SOURCE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="QTOOL_TEST_VLLM_SOURCE is not set")]

FUSED = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"]
GPUS = {"Ampere": 80, "Hopper": 90, "Blackwell": 100}
SHAPES = [(1536, 768), (960, 576)]
ACTIVATIONS = (None, "int8", "int8-asym", "fp8", "fp8-static")
INTEGERS = itertools.product((2, 3, 4, 5, 6, 8), (None, 16, 32, 64, 128, 256), (True, False), ACTIVATIONS)
BLOCK_FLOATS = {"nvfp4": "nvfp4", "mxfp4": "mxfp4", "fp8_block": "fp8-group"}
SCHEMES = [
    *(
        Scheme(bits=bits, groupsize=size, symmetric=symmetric, activations=activations)
        for bits, size, symmetric, activations in INTEGERS
    ),
    *(Scheme(bits=8, groupsize=None, type="fp", activations=each) for each in (None, "fp8", "fp8-static")),
    Scheme(bits=4, groupsize=128, ordered=True),
    *(Scheme.on(grid, each) for grid, rounded in BLOCK_FLOATS.items() for each in (None, rounded)),
]


class Case(NamedTuple):
    format: str
    scheme: Scheme
    shape: tuple[int, int]
    gpu: str = "Hopper"
    dtype: str = "bfloat16"

    def is_writable(self):
        whole_groups = self.shape[1] % self.scheme.group(self.shape[1]) == 0
        return whole_groups and not CODECS[self.format].CONSTRAINTS.obstacle(
            FUSED[0], self.scheme, self.shape
        )

    def question(self, schemes=None):
        schemes = schemes or dict.fromkeys(FUSED, self.scheme)
        return {
            "quantization_config": CODECS[self.format].describe(schemes, ["lm_head"], "model.embed_tokens"),
            "shape": self.shape,
            "dtype": self.dtype,
            "capability": GPUS[self.gpu],
        }

    def is_unchecked(self):
        """Whether vLLM falls back to a kernel that it asks nothing. The table does not count on those."""
        if self.format == "awq":
            return self.scheme.groupsize in (16, 256)  # Marlin refuses these.
        is_w4a8 = self.scheme.bits == 4 and self.scheme.activations == "fp8"
        return is_w4a8 and self.dtype == "float16"  # CUTLASS refuses this.

    def is_in_the_table(self):
        kernel = CONSUMERS["vllm"].formats[self.format].kernel_for(self.scheme, self.shape)
        if kernel is None:
            return False
        return kernel.hardware in ("", self.gpu) and (kernel.float16 or self.dtype != "float16")


def ask_vllm(questions):
    """For each question, the error that vLLM raises, or None."""
    command = [sys.executable, OTHERS / "vllm_chooser.py", SOURCE]
    done = subprocess.run(command, input=json.dumps(questions), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_table_says_what_vllm_says():
    cases = [Case(*each) for each in itertools.product(CODECS, SCHEMES, SHAPES, GPUS)]
    cases += [Case(format, scheme, SHAPES[0], dtype="float16") for format in CODECS for scheme in SCHEMES]
    cases = [case for case in cases if case.is_writable()]
    int4 = Case("compressed-tensors", Scheme(bits=4, groupsize=128), SHAPES[0])
    mixed = dict.fromkeys(FUSED, int4.scheme) | {
        FUSED[2]: Scheme(bits=4, groupsize=128, activations="int8-asym")
    }

    *errors, mixed_error = ask_vllm([*(case.question() for case in cases), int4.question(mixed)])

    # vLLM refuses v's scheme by itself, but reads q's for all three. So the table must rule out such a mix.
    assert mixed_error is None and CONSUMERS["vllm"].formats["compressed-tensors"].mixes == "fused"
    assert 0 < errors.count(None) < len(errors)
    for case, error in zip(cases, errors, strict=True):
        assert case.is_in_the_table() == (error is None and not case.is_unchecked()), (case, error)
