"""What bitsandbytes saves, judged against that library's own dequantization."""

import pytest
import torch

from qtool.checkpoint.dequantized import tensor
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError
from tests.helpers import architectures, tiny
from tests.helpers.quantized_sources import by_bitsandbytes, plain_bitsandbytes

pytestmark = pytest.mark.slow

UP = "model.layers.0.mlp.up_proj.weight"
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
KINDS = {
    "NF4": FOUR_BITS,
    "FP4": FOUR_BITS | {"bnb_4bit_quant_type": "fp4"},
    "NF4, with double quantization": FOUR_BITS | {"bnb_4bit_use_double_quant": True},
    "NF4, stored as floats": FOUR_BITS | {"bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}


def assert_close(found, expected):
    """The two differ by float32's rounding, since they multiply in another order."""
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_are_those_that_bitsandbytes_gives(tmp_path, kind, monkeypatch):
    # An MLP this wide has several blocks of scales, and these pieces start inside blocks of codes.
    monkeypatch.setattr(tensor, "_ELEMENTS_AT_ONCE", 51 * 96)
    source = tiny.write(tmp_path / "float", intermediate_size=416, num_hidden_layers=1)
    expected = by_bitsandbytes(source, tmp_path / "packed", **KINDS[kind])
    checkpoint = Checkpoint(tmp_path / "packed")
    assert checkpoint.dequantization.name == f"bitsandbytes {kind.partition(',')[0]}"
    assert set(checkpoint) == set(expected)
    for name, values in expected.items():
        assert_close(checkpoint[name], values)


def test_gpt2s_turned_linears_are_turned_back(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    original = GPT2LMHeadModel(GPT2Config(vocab_size=512, n_embd=64, n_layer=1, n_head=2, n_positions=64))
    architectures.randomize(original).save_pretrained(tmp_path / "float")
    by_bitsandbytes(tmp_path / "float", tmp_path / "packed", **FOUR_BITS)
    checkpoint = Checkpoint(tmp_path / "packed", keep_names=True)
    for name in ("transformer.h.0.attn.c_proj.weight", "transformer.h.0.mlp.c_fc.weight"):
        weight = original.get_parameter(name)
        assert 0 < (checkpoint[name] - weight).norm() / weight.norm() < 0.15


@plain_bitsandbytes()
def test_rows_that_end_inside_a_byte(model):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(9, 33, generator=torch.Generator().manual_seed(0))
    codes, state = quantize_4bit(weight, quant_type="nf4")
    parts = {f"{UP}.{suffix}": part for suffix, part in state.as_dict(packed=True).items()}
    tiny.edit(model, lambda tensors: tensors.update({UP: codes, **parts}))
    checkpoint = Checkpoint(tiny.configure(model, quantization_config=FOUR_BITS))
    assert_close(checkpoint.tensor(UP, slice(3, 8)), dequantize_4bit(codes, state)[3:8])


@pytest.mark.parametrize(
    "kind, damage, cause",
    [
        ("NF4", lambda tensors: tensors.pop(f"{UP}.absmax"), f"lacks {UP}.absmax"),
        ("NF4", lambda tensors: tensors[f"{UP}.quant_state.bitsandbytes__nf4"].fill_(7), "a block size"),
        ("NF4", lambda tensors: tensors.update({UP: tensors[UP][1:]}), "not the 7680 bytes"),
        ("int8", lambda tensors: tensors[f"{UP}_format"].fill_(2), "the tiles of one kind of GPU"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(model, tmp_path, kind, damage, cause):
    by_bitsandbytes(model, tmp_path / "packed", **KINDS[kind])
    with pytest.raises(InputError, match=cause):
        Checkpoint(tiny.edit(tmp_path / "packed", damage))[UP]
