"""run_modelopt_blocks.py IDS MODEL OUT CONFIG...: ModelOpt's exporter and dequantizer, for FP4 and block FP8.

It writes OUT/CONFIG. Then it saves the weights of each folder in OUT, as it dequantizes them, in FOLDER.pt.
Its simulation of these formats needs a GPU, so there are no logits.
"""

import copy
import json
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def dequantized(module, tensors):
    codes = tensors[f"{module}.weight"]
    scales = tensors[f"{module}.weight_scale"]
    if codes.dtype == torch.float8_e4m3fn:
        weight = FP8QTensor(codes.shape, torch.float32, codes)
        return weight.dequantize(scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    shape = torch.Size([len(codes), 2 * codes.shape[1]])
    if scales.dtype == torch.uint8:
        return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scales, block_sizes={-1: 32})
    weight = NVFP4QTensor(shape, torch.float32, codes)
    return weight.dequantize(
        scale=scales, double_scale=tensors[f"{module}.weight_scale_2"], block_sizes={-1: 16}
    )


ids, source, out = torch.tensor([json.loads(sys.argv[1])]), *sys.argv[2:4]
for name in sys.argv[4:]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, name)) | {"algorithm": "max"}, lambda each: each(ids))
    export_hf_checkpoint(model, export_dir=f"{out}/{name}")
for folder in [each for each in Path(out).iterdir() if each.is_dir()]:
    tensors = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    torch.save({module: dequantized(module, tensors) for module in modules}, f"{folder}.pt")
