"""Tensors that a checkpoint holds beyond those of its config.

transformers ignores them all. That is right for a value head or a trainer's buffers. A surplus block, norm or
bias is more likely a sign that the config is another model's.
"""

import re
from collections.abc import Collection

from qtool.checkpoint import tensor_names
from qtool.checkpoint.reader import Checkpoint
from qtool.errors import InputError

_BUFFER = re.compile(r".*(rotary_emb\.\w+|\._extra_state|\.masked_bias)")
_IN_DECODER = re.compile(r"(model\.(layers|embed_tokens|norm)|lm_head)\.")
_BLOCK = re.compile(r"model\.layers\.(\d+)\.")


def check_surplus(checkpoint: Checkpoint, expected: Collection[str], layers: int) -> None:
    """Refuse the tensors that could be part of the model, and say which others are left out."""
    left_out = []
    for name in checkpoint:
        if name in expected or _BUFFER.fullmatch(name) or _is_idle_bias(checkpoint, name):
            continue
        could_matter = name.endswith((".weight", ".bias")) or checkpoint.quantized
        if could_matter and _IN_DECODER.match(name) and not _is_draft(checkpoint, name, layers):
            raise InputError(
                f"{checkpoint.folder} holds {name}, for which its config.json has no place, so a loader "
                "would run the model without it. Check that config.json belongs to these weights, "
                "or remove the tensor if it is not meant."
            )
        left_out.append(name)
    tensor_names.report_left_out(left_out, "The checkpoint")


def _is_idle_bias(checkpoint: Checkpoint, name: str) -> bool:
    """AutoGPTQ gave every linear a bias, of zeros where the model has none, and dequantizing keeps them."""
    return name.endswith(".bias") and bool(_IN_DECODER.match(name)) and not checkpoint.tensor(name).any()


def _is_draft(checkpoint: Checkpoint, name: str, layers: int) -> bool:
    """Blocks that predict further tokens are numbered on from the model's last."""
    block = _BLOCK.match(name)
    return bool(checkpoint.config.get("num_nextn_predict_layers") and block and int(block[1]) >= layers)
