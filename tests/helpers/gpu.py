"""What the tests of GPU code share. They run in Triton's interpreter, or with QTOOL_TEST_GPU=1 on a GPU."""

import os
import runpy
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from qtool.kernels import selftest, selftest_features, selftest_fusions
from qtool.kernels.gpu import layout, tile_sizes
from qtool.models.decoder import Decoder, backend_for
from qtool.models.native import NativeModel
from qtool.numerics.weight import dense
from tests.helpers import ptx, tiny
from tests.helpers.kernel_cases import make_weight
from tests.helpers.paths import ROOT

DEVICE = torch.device("cuda:0" if os.environ.get("QTOOL_TEST_GPU") else "cpu")
HALVES = [torch.float16, torch.bfloat16]
# These changes make a tiny model smaller still, since the interpreter runs a program for each head.
SMALL_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL_DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 16,
}


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _teach_the_interpreter_bf16():
    """It holds bf16 as integers, multiplies those, and truncates where a GPU rounds."""
    builder = interpreter.InterpreterBuilder
    dot, cast, multiply = builder.create_dot, builder.cast_impl, builder.create_fmul

    def rounding_cast(self, source, target):
        source = _widened(source)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        halves = torch.from_numpy(source.data.astype(np.float32)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(halves.numpy(), tl.bfloat16)

    def rounding_product(self, a, b):
        product = multiply(self, _widened(a), _widened(b))
        return rounding_cast(self, product, a.dtype) if a.dtype.scalar == tl.bfloat16 else product

    builder.cast_impl = rounding_cast
    builder.create_fmul = rounding_product
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)


def run_as_nvidia(monkeypatch):
    """Make the interpreter unpack weights by NVIDIA's instructions, and not as other makers' GPUs do."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", ptx.create_inline_asm)
        monkeypatch.setattr(layout, "has_ptx", lambda device: True)


_teach_the_interpreter_bf16()
runpy.run_path(str(ROOT / "benchmarks/gpu/interpreter.py"))["mend_loop_bounds"]()


def weight(form, rows, columns, groupsize, dtype, activations=None):
    w = make_weight(form, rows, columns, groupsize, dtype)
    if activations is None:
        return w
    input_scale = torch.tensor([0.004]) if activations == "fp8-static" else None
    return replace(
        w, scheme=w.scheme.model_copy(update={"activations": activations}), input_scale=input_scale
    )


def multiply(kernel, x, w, bias=None, residual=None):
    x, bias, residual = (None if each is None else each.to(DEVICE) for each in (x, bias, residual))
    return kernel.matmul(x, kernel.pack(w.to(DEVICE)), bias, residual).cpu()


def decoder(folder, capacity, kind="xpu", **options):
    """On the GPU kernels. Those of an "xpu" are Triton's alone."""
    model = NativeModel(folder)
    backend = backend_for(model, DEVICE, kind=kind, **options)
    return Decoder(model, backend, capacity)


def write_with_mixed_grids(qtool, folder, *, activations="float"):
    """A tiny model in which each matrix has a grid of its own. Returns its folder, and the logits of `IDS`.

    Those are transformers' on the dequantized weights, or plain torch's if `activations` are "rounded".
    """
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
    source = tiny.write(folder / "float", **sizes, **SMALL_ATTENTION)
    uses = {
        "q_proj": {"linear:q4_k": {"method": "rtn"}},
        "k_proj": {"linear:iq4_xs": {"method": "rtn"}},
        "v_proj": {"linear:q6_k": {"method": "rtn"}},
        "o_proj": {"linear:fp8-block": {"activations": activations}},
        "gate_proj": {"linear:q3_k": {"method": "rtn"}},
        "up_proj": {"linear:nvfp4": {"method": "rtn", "activations": "float"}},
    }
    spec = {
        "linear:mxfp4": {"method": "rtn", "activations": activations},
        "embedding": {"grid": "q5_k"},
        "overrides": [{"match": f"*.{name}", "use": use} for name, use in uses.items()],
    }
    quantized = folder / "quantized"
    done = qtool("quantize", source, "--quant", spec, "--max-kl", "none", "-o", quantized)
    assert done.code == 0, done.err
    if activations == "rounded":
        return quantized, tiny.logits(quantized)
    checkpoint = NativeModel(quantized).checkpoint
    tiny.edit(source, lambda tensors: tensors.update({name: dense(checkpoint[name]) for name in tensors}))
    return quantized, tiny.transformers_logits(source)


def skip_self_tests(monkeypatch):
    """They are slow in the interpreter, and are tested elsewhere."""
    monkeypatch.setattr(selftest, "check_kernel", lambda *arguments: None)
    monkeypatch.setattr(selftest, "check_ops", lambda *arguments: None)
    monkeypatch.setattr(selftest_features, "check_form", lambda *arguments: None)
    monkeypatch.setattr(selftest_features, "check_experts", lambda *arguments, **keywords: None)
    monkeypatch.setattr(selftest_fusions, "check_fusion", lambda *arguments, **keywords: None)


def use_large_tiles(monkeypatch):
    """The interpreter's time follows the number of programs, and the GEMV's own tiles have only 8 rows."""
    tiles = [tile_sizes.Tile(tokens, rows=128, depth=1, warps=4, stages=3) for tokens in (1, 16, 64, 128)]
    monkeypatch.setattr(tile_sizes, "TILES", tiles)


def run_programs_backward(monkeypatch):
    """The interpreter runs a launch's programs one after another. A GPU may take them in any order."""
    place = interpreter.InterpreterBuilder.set_grid_idx

    def place_from_the_end(self, *indices):
        place(self, *(size - 1 - index for size, index in zip(self.grid_dim, indices, strict=True)))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", place_from_the_end)


def distance(found, expected):
    """The worst row's, relative."""
    return float(((found.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
