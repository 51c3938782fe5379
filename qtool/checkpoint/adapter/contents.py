"""An adapter's tensors, sorted by the module that each belongs to and the part that it plays there."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qtool.checkpoint import meta_layout, tensor_names, zeroed_tensors
from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.errors import InputError
from qtool.formats.stored import FLOATS, Stored

# This finds a tensor's name within the decoder, behind whatever prefix PEFT and the trainer gave it.
_IN_DECODER = re.compile(r"(?:.*?\.)??((?:layers\.\d+|embed_tokens|norm|lm_head)\..+)")
_BUFFER = re.compile(r"rotary_emb\.|trainable_tokens_original")
# A part is one of the tensors from which a module's update is made, such as LoRA's A.
_PART = re.compile(
    r"(?P<module>.+?)(\.base_layer|\.token_adapter)*"
    r"\.(?P<part>lora_(embedding_)?[abe]|(lora_)?magnitude(_vector)?|ia3_l|hada_w[12]_[ab]|lokr_w[12](_[ab])?"
    r"|vera_lambda_[bd]|oft_r|trainable_tokens_delta)(\.default)?(\.weight|(?P<bias>\.bias))?",
    re.IGNORECASE,
)
# All of VeRA's modules share these two matrices.
_SHARED = re.compile(r"base_model\.(vera_[AB])")
# This is a whole weight or bias of the model. The groups say whether it is the original or a trained copy.
_WHOLE = re.compile(
    r"(?P<module>.+?)(?P<original>(\.base_layer|\.token_adapter|\.original_module)*)"
    r"(?P<copy>\.(modules_to_save|ln_tuning_layers)(\.default)?)?\.(?P<parameter>weight|bias)"
)


@dataclass
class AdapterContents:
    """The tensors of an adapter, by what they do.

    `parts` has each module's factors under short names, such as lora_a, lora_b_bias and magnitude.
    `originals` are the base model's own tensors as training left them, and `copies` those of modules that
    were trained in their place. The difference matters where two modules share one tensor. `shared` are
    the factors that all modules have in common.
    """

    parts: dict[str, dict[str, Stored]] = field(default_factory=lambda: defaultdict(dict))
    originals: dict[str, Stored] = field(default_factory=dict)
    copies: dict[str, Stored] = field(default_factory=dict)
    shared: dict[str, Stored] = field(default_factory=dict)


def sort_tensors(
    tensors: Mapping[str, Stored], settings: AdapterSettings, config: Mapping[str, Any]
) -> AdapterContents:
    """Sort an adapter's tensors. `config` is the base model's, which torchtune's order of rows follows."""
    tensors = zeroed_tensors.guarded(tensor_names.without_wrappers(tensors), zero_centered_norms=True)
    if meta_layout.has_meta_keys(tensors):
        tensors = meta_layout.reordered(meta_layout.renamed(tensors), config)
    contents = AdapterContents()
    left_out = []
    for key, stored in tensors.items():
        if tensor_names.is_for_images(key) or _BUFFER.search(key):
            continue
        if shared := _SHARED.fullmatch(key):
            contents.shared[shared[1].lower()] = stored
            continue
        inner = _IN_DECODER.fullmatch(key)
        if inner is None:
            left_out.append(key)
            continue
        name = inner[1] if inner[1].startswith("lm_head.") else f"model.{inner[1]}"
        _place(contents, name, stored, settings)
    if not (contents.parts or contents.copies or contents.originals):
        raise _empty(settings)
    tensor_names.report_left_out(left_out, "The adapter")
    return contents


def sort_whole_models_tensors(tensors: Mapping[str, Stored], settings: AdapterSettings) -> AdapterContents:
    """Sort a PEFT adapter's tensors by their `flat_name`. None is left out, not even a tower's."""
    tensors = zeroed_tensors.guarded(tensor_names.without_wrappers(tensors), zero_centered_norms=True)
    contents = AdapterContents()
    for key, stored in tensors.items():
        if shared := _SHARED.fullmatch(key):
            contents.shared[shared[1].lower()] = stored
        elif not _BUFFER.search(key):
            _place(contents, tensor_names.flat_name(key), stored, settings)
    if not (contents.parts or contents.copies or contents.originals):
        raise _empty(settings)
    if any(module.endswith(".experts") for module in contents.parts):
        raise InputError(
            f"The adapter in {settings.folder} changes fused experts, into which qtool cannot merge it. "
            "Merge it with PEFT's merge_and_unload, and name the result."
        )
    return contents


def _empty(settings: AdapterSettings) -> InputError:
    return InputError(
        f"The adapter in {settings.folder} holds no weights for a language model. Use an earlier save."
    )


def _place(contents: AdapterContents, name: str, stored: Stored, settings: AdapterSettings) -> None:
    """Add one tensor to the contents."""
    # AdaLoRA may prune a module's rank to zero.
    may_be_empty = settings.config.peft_type == "ADALORA" and len(stored.shape) == 2 and ".lora_" in name
    if stored.dtype not in FLOATS or not stored.shape or (0 in stored.shape and not may_be_empty):
        raise InputError(
            f"{stored.name} in {stored.file} is empty or is not a float tensor. If training was sharded or "
            "quantized, save the adapter again with its tensors gathered as floats."
        )
    if found := _PART.fullmatch(name):
        part = found["part"].lower().replace("embedding_", "")
        if "magnitude" in part:
            part = "magnitude"
        if found["bias"]:
            part = f"{part}_bias"
        tensor_names.add_once(contents.parts[found["module"]], part, stored)
    elif found := _WHOLE.fullmatch(name):
        is_copy = found["copy"] or (not found["original"] and settings.trains_copy_of(found["module"]))
        # PEFT saves a copy twice, under two names, when it also saves a resized embedding.
        target = contents.copies if is_copy else contents.originals
        target[f"{found['module']}.{found['parameter']}"] = stored
    else:
        raise InputError(
            f"The adapter in {settings.folder} holds {stored.name}, which qtool cannot merge. "
            "Merge it with the tool that trained it, and name the result."
        )
