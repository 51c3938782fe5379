"""The config.json that an output carries."""

from typing import Any

from qtool.formats.checkpoint import dtype_name
from qtool.models.pretrained import Pretrained


def config_for(model: Pretrained, tied: bool) -> dict[str, Any]:
    """config.json, less any quantization."""
    dropped = ("quantization_config", "auto_map")  # the second names code, which is not copied
    config = {key: value for key, value in model.checkpoint.config.items() if key not in dropped}
    if not {"bos_token_id", "eos_token_id"} & config.keys():  # as from params.json
        config |= {"bos_token_id": model.tokenizer.bos_id, "eos_token_id": sorted(model.tokenizer.stop_ids)}
    dtype = dtype_name(model.checkpoint.dtype)
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"dtype": dtype}
    return config | {"tie_word_embeddings": tied}
