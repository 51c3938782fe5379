"""Checkpoints that ship quantized, made by the libraries that make the real ones where those run on a CPU."""

import importlib
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import pad

from tests.helpers import architectures, tiny


def tensors_in(folder):
    tensors = {}
    for file in Path(folder).glob("*.safetensors"):
        tensors |= load_file(file)
    return tensors


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def is_linear(name):
    return name.endswith(("_proj.weight", "_proj", ".w1.weight", ".w2.weight", ".w3.weight"))


def _whole_blocks(weight, block):
    rows, columns = weight.shape[-2:]
    return pad(weight, (0, -columns % block[1], 0, -rows % block[0]))


def block_fp8(weight, block, scale_fmt="float"):
    """Return transformers' codes and scales, and its values for them.

    transformers takes only whole blocks. So the weight is padded with zeros, as DeepSeek's own code does.
    """
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"weight": _whole_blocks(weight, block)}).values()
    values = Fp8Dequantize(quantizer).convert({"weight": codes, "weight_scale_inv": scales.float()})["weight"]
    rows, columns = weight.shape[-2:]
    return codes[..., :rows, :columns].contiguous(), scales, values[..., :rows, :columns]


def to_block_fp8(folder, block, scale_fmt="float"):
    """Quantize a folder's linears in place, and return the float tensors that it then means."""
    expected = {}

    def quantize(tensors):
        expected.update(tensors)
        for name in filter(is_linear, expected):
            tensors[name], tensors[f"{name}_scale_inv"], expected[name] = block_fp8(
                tensors[name], block, scale_fmt
            )

    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "scale_fmt": scale_fmt,
    }
    tiny.configure(tiny.edit(folder, quantize), quantization_config=settings)
    return expected


def gpt_oss_in_mxfp4(folder):
    """Write a gpt-oss whose experts have random codes and scales."""
    generator = torch.Generator().manual_seed(0)

    def random_bytes(low, high, shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = random_bytes(0, 256, (experts, outputs, inputs // 32, 16))
            tensors[f"{name}_scales"] = random_bytes(120, 124, (experts, outputs, inputs // 32))

    architectures.write(folder, "gpt_oss", torch.bfloat16, intermediate_size=96)
    return tiny.configure(tiny.edit(folder, quantize), quantization_config={"quant_method": "mxfp4"})


@contextmanager
def plain_bitsandbytes():
    """Keep bitsandbytes from fetching a kernel from the Hub, and from compiling others for minutes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        importlib.import_module("bitsandbytes")
    with torch.compiler.set_stance("force_eager"):
        yield


@plain_bitsandbytes()
def by_bitsandbytes(source, folder, **settings):
    """Let transformers quantize and save a model, and return the weights that bitsandbytes gives back."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, dtype=torch.float32)
    model.save_pretrained(folder)
    architectures.add_tokenizer(folder)
    return model.dequantize(torch.float32).state_dict()
