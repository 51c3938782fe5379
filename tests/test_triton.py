"""The Triton kernel without a GPU: its arithmetic in the interpreter, and its build by the compiler."""

import importlib
import itertools
import re

import pytest
import torch
from test_kernels import CPU, assert_product, make_weight

from qtool.kernels import triton as kernel
from qtool.spec import Scheme
from qtool.weight import QuantizedWeight, dense

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.gpu_offline
every_tile = pytest.mark.parametrize("tile", kernel.TILES, ids=lambda tile: f"{tile.tokens}x{tile.rows}")
INT4 = Scheme(bits=4, groupsize=32)


def load_source():
    """`triton.jit` reads TRITON_INTERPRET as it decorates, so a change needs the module anew."""
    return importlib.reload(importlib.import_module("qtool.kernels.triton_int4")).int4_matmul


@pytest.fixture
def interpreter():
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        load_source()
        yield
    load_source()


# The interpreter's tl.dot is wrong for bf16, which is therefore only compiled.
@every_tile
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "form, groupsize, tokens, rows, columns",
    [
        ("int4", 32, 1, 33, 352),
        ("int4-asym", 8, 2, 131, 160),
        ("int4-asym", 24, 17, 7, 96),
        ("int4", 64, 16, 32, 128),
        ("int4", None, 17, 33, 160),
        ("int4-asym", None, 129, 131, 37),
    ],
)
def test_matmul(interpreter, monkeypatch, tile, dtype, form, groupsize, tokens, rows, columns):
    monkeypatch.setattr(kernel, "TILES", (tile,))
    w, x = make_weight(form, rows, columns, groupsize, dtype), torch.randn(tokens, columns).to(dtype)
    assert kernel.supports(w.scheme, columns, CPU) is None
    y = kernel.matmul(x, kernel.pack(w), None, None)
    assert y.dtype == dtype
    assert_product(y, x, w, precision=max(3e-6, torch.finfo(dtype).eps))


@every_tile
def test_bias_residual_and_strided_tensors(interpreter, monkeypatch, tile):
    monkeypatch.setattr(kernel, "TILES", (tile,))
    w, x = make_weight("int4-asym", 37, 64, 32), torch.randn(64, 17).T
    w = QuantizedWeight(*(part.T.contiguous().T for part in (w.codes, w.scales, w.zeros)), w.scheme)
    for bias, residual in itertools.product([None, torch.randn(74)[::2]], [None, torch.randn(37, 17).T]):
        assert_product(kernel.matmul(x, kernel.pack(w), bias, residual), x, w, bias, residual)


def test_nan_spreads_through_its_own_token_only(interpreter):
    x = torch.randn(3, 96)
    x[1, 0] = torch.nan
    y = kernel.matmul(x, kernel.pack(make_weight("int4", 7, 96, 32)), None, None)
    assert y[1].isnan().all() and y[::2].isfinite().all()


def test_wrong_shapes_are_refused():
    packed, x = kernel.pack(make_weight("int4", 7, 96, 32)), torch.ones(2, 96)
    for given, bias, residual in [(x[:, :64], None, None), (x, x[0], None), (x, None, x[:1, :7])]:
        with pytest.raises(ValueError, match="shape"):
            kernel.matmul(given, packed, bias, residual)


def test_rows():
    w = make_weight("int4-asym", 7, 96, 32)
    assert torch.equal(kernel.rows(torch.tensor([[6, 2]]), kernel.pack(w), torch.float32), dense(w)[[6, 2]])


def test_tiles_are_chosen_by_tokens():
    assert [kernel.choose_tile(m).tokens for m in (1, 16, 17, 64, 65, 9000)] == [16, 16, 64, 64, 128, 128]


def test_supports_gives_its_reasons(monkeypatch):
    cuda = torch.device("cuda")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert kernel.supports(INT4, 96, cuda) is None
    assert "float" in kernel.supports(None, 96, cuda)
    assert "int8" in kernel.supports(Scheme(bits=8, groupsize=32), 96, cuda)
    for bits, kind in ((2, "int"), (3, "int"), (8, "fp")):
        assert f"{kind}{bits}" in kernel.supports(Scheme(bits=bits, groupsize=None, type=kind), 96, cuda)
    assert "round activations" in kernel.supports(Scheme(bits=4, groupsize=32, activations="fp8"), 96, cuda)
    assert "not 12" in kernel.supports(Scheme(bits=4, groupsize=12), 96, cuda)
    assert "needs a GPU" in kernel.supports(INT4, 96, CPU)
    monkeypatch.setenv("CC", "/nothing")
    assert "C compiler" in kernel.supports(INT4, 96, cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "has 7.5" in kernel.supports(INT4, 96, cuda)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "not installed" in kernel.supports(INT4, 96, cuda)


@pytest.mark.slow
@every_tile
@pytest.mark.parametrize("dtype, extras", [("bf16", True), ("fp16", False), ("fp32", True)])
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_compiles_to_a_cubin(tmp_path, monkeypatch, tile, dtype, extras, capability):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    function = load_source()
    pointers = {"data": "*i32", "x": f"*{dtype}", "scales": f"*{dtype}", "y": f"*{dtype}"}
    optional = {"zeros": "*u8", "bias": f"*{dtype}", "residual": f"*{dtype}"}
    constants = {"K": 4096 if extras else 352, "GROUP": 128 if extras else 352}
    constants |= {"BLOCK_M": tile.tokens, "BLOCK_N": tile.rows, "BLOCK_K": tile.depth}
    if extras:
        pointers |= optional
    else:
        constants |= dict.fromkeys(optional)
    names = function.arg_names
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in names}
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in pointers}  # as torch's tensors are
    compiled = triton.compile(
        triton.compiler.ASTSource(function, signature, constants, aligned),
        target=triton.backends.compiler.GPUTarget("cuda", capability, 32),
        options={"num_warps": tile.warps, "num_stages": tile.stages},
    )
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert compiled.metadata.shared <= 99 * 1024  # what sm_86 and sm_89 give a block
    assert ("mma" in compiled.asm["ptx"].replace("int4_matmul", "")) == (dtype != "fp32")
    assert set(re.findall(r"tt\.addptr .*, tensor<[\dx]+(i\d+)>", compiled.asm["ttir"])) == {"i64"}
