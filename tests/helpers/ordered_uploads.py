"""A checkpoint whose groups are in activation order, packed in plain torch as uploads are."""

import shutil

import torch

from tests.helpers import tiny

SIZE = 32


def words(codes, bits):
    """Along each row, and with no code across a word's end."""
    count = 32 // bits
    runs = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
    return (runs << bits * torch.arange(count)).sum(-1).int()


def upload(model, folder, format="gptq", bits=4):
    """Rounds `model` in place, to the floats that the new `folder` holds as codes."""
    shutil.copytree(model, folder)
    floats, middle = {}, 1 << bits - 1

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            W, module = tensors.pop(name), name.removesuffix(".weight")
            seed = torch.Generator().manual_seed(W.shape[1] + ("v_proj" in name))  # q and k share an order
            g_idx = torch.randperm(W.shape[1], generator=seed).int() // SIZE
            peaks = torch.stack([W[:, g_idx == g].abs().amax(1) for g in range(W.shape[1] // SIZE)], 1)
            scales = (peaks / (middle - 1) + 1e-4).bfloat16().float()
            codes = (W / scales[:, g_idx]).round() + middle
            floats[name] = (codes - middle) * scales[:, g_idx]
            if format == "gptq":
                zeros = words(torch.full(scales.T.shape, middle - 1), bits)
                parts = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": g_idx}
            else:
                parts = {"packed": words(codes, bits), "scale": scales, "g_idx": g_idx}
                parts = {f"weight_{k}": t for k, t in (parts | {"shape": torch.tensor(W.shape)}).items()}
            tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}

    tiny.edit(folder, pack)
    tiny.edit(model, lambda tensors: tensors.update(floats))
    weights = {"num_bits": bits, "strategy": "group", "group_size": SIZE, "actorder": "group"}
    settings = {
        "gptq": {"bits": bits, "group_size": SIZE, "sym": True, "desc_act": True},
        "compressed-tensors": {
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        },
    }
    return tiny.configure(folder, quantization_config={"quant_method": format, **settings[format]})
