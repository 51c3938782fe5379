"""GGUF's blocks, judged by the gguf package's decoders."""

import gguf
import pytest
import torch

from qtool.formats.gguf import CONSTRAINTS, decode, encode
from qtool.formats.gguf.library import dequantized_rows
from qtool.formats.gguf.types import SCHEMES, block_bytes, block_weights, kind_of
from qtool.numerics.weight import rounded
from qtool.spec import Scheme

# Each of these has narrower codes, larger groups or zero points, beside the type that holds it.
WIDENED = [
    (Scheme(bits=2, groupsize=64), "Q4_0"),
    (Scheme(bits=5, groupsize=None), "Q5_0"),
    (Scheme(bits=6, groupsize=128), "Q8_0"),
    (Scheme(type="affine", bits=3, groupsize=64), "Q4_1"),
    (Scheme(type="affine", bits=5, groupsize=128), "Q5_1"),
    (Scheme(type="iq4_nl", bits=4, groupsize=128), "IQ4_NL"),
    (Scheme(bits=5, groupsize=32, symmetric=False), "Q5_1"),
]


def random_blocks(kind, generator):
    """Return rows of any bytes, but for scales that are not finite, or that no quantizer writes."""
    data = torch.randint(0, 256, (400, block_bytes(kind)), dtype=torch.uint8, generator=generator)
    if kind == "NVFP4":
        data[:, :4] %= 0x7F
    if kind == "MXFP4":
        data[:, 0] = data[:, 0].clamp(2, 250)
    is_finite = dequantized_rows(data.numpy(), kind).isfinite().all(1)
    return data[is_finite][:60].reshape(20, -1)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("kind", SCHEMES)
def test_any_bytes_mean_what_the_gguf_package_says_and_come_back(kind):
    assert (block_weights(kind), block_bytes(kind)) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = random_blocks(kind, torch.Generator().manual_seed(0))
    weight = decode(data, SCHEMES[kind])
    assert torch.equal(weight.dequantize(), dequantized_rows(data.numpy(), kind))
    assert torch.equal(encode(weight), data)


@pytest.mark.parametrize(
    "scheme, kind", [*((each, kind) for kind, each in SCHEMES.items()), *WIDENED], ids=str
)
def test_each_grid_goes_through_its_type_and_back(scheme, kind):
    generator = torch.Generator().manual_seed(1)
    matrix = torch.randn(9, 768, generator=generator) * torch.rand(9, 768, generator=generator) ** 4
    matrix[0, :256] = 0
    matrix[1] = matrix[1].abs() + 1
    weight = rounded(matrix, scheme, torch.float16)
    global_scale = float(weight.super_scales[0]) if kind == "NVFP4" else 1.0
    assert kind_of(scheme) == kind and CONSTRAINTS.obstacle("linear", scheme, matrix.shape) is None

    data = encode(weight)
    theirs = dequantized_rows(data.numpy(), kind) * global_scale
    # A zero point becomes an offset in float16.
    torch.testing.assert_close(theirs, weight.dequantize(), rtol=0, atol=0 if scheme.symmetric else 2e-3)
    back = decode(data, scheme, global_scale).tensors()
    assert back.keys() == weight.tensors().keys()
    for name, tensor in weight.tensors().items():
        assert back[name].dtype == tensor.dtype and torch.equal(back[name].float(), tensor.float()), name


@pytest.mark.parametrize(
    "scheme, width, words",
    [
        (SCHEMES["Q4_K"], 576, "multiple of 256"),
        (SCHEMES["NVFP4"], 96, "multiple of 64"),
        (Scheme(type="affine", bits=6, groupsize=32), 64, "zero points"),
        (Scheme(bits=5, groupsize=16), 64, "multiple of 32"),
        (Scheme.on("nvfp4", "nvfp4"), 64, "rounded activations"),
        (Scheme.on("fp8_block"), 128, "FP8"),
    ],
    ids=str,
)
def test_what_no_type_holds_is_named(scheme, width, words):
    assert words in CONSTRAINTS.obstacle("linear", scheme, (32, width))
