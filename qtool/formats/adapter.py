"""A LoRA adapter from PEFT or torchtune, merged into each tensor as it is read."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtool import bounds
from qtool.errors import InputError
from qtool.formats import meta, shards
from qtool.formats.stored import FLOATS, Stored
from qtool.output import folder_of
from qtool.text import read_json

CONFIG = "adapter_config.json"
PAIR = ("model.embed_tokens.weight", "lm_head.weight")
_HARMLESS = {  # any other setting that is on is a variant that the merge would get wrong
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "modules_to_save"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([ab])(?:\.default)?(?:\.weight)?", re.IGNORECASE)


def text_name(name: str) -> str:
    """In a model with images, as a text model has it. Works on patterns too."""
    return re.sub(r"language_model\\*\.", "", name)


def text_part(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    images = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
    return {text_name(name): stored for name, stored in tensors.items() if not images.match(name)}


class Adapter:
    def __init__(self, path: Path) -> None:
        self.folder = folder_of(path)
        if not path.exists() or not (self.folder / CONFIG).is_file():
            raise InputError(f"There is no {CONFIG} at {path}. Give --adapter the adapter's folder.")
        self.settings = read_json(self.folder / CONFIG)
        self._check_variant()
        files = [file for file in shards.weight_files(self.folder) if file.name.startswith("adapter")]
        files = [path] if path.is_file() and path.name != CONFIG else files
        files = [file for file in files if file.name == "adapter_model.safetensors"] or files
        if (len(files) > 1 and len({file.stem for file in files}) > 1) or not files:
            found = "several adapters" if files else "no adapter_model.safetensors"
            raise InputError(f"{self.folder} holds {found}. Give --adapter the file of weights itself.")
        self.file = files[0]

    def _check_variant(self) -> None:
        on = [key for key, value in self.settings.items() if value and key not in _HARMLESS]
        if str(self.settings.get("peft_type", "LORA")).upper() != "LORA":
            on = ["peft_type"]
        if self.settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            on = ["init_lora_weights"]  # those change the base model too
        if (rooted := self.settings.get("use_rslora")) not in (None, True, False):
            raise InputError(
                f"use_rslora in {self.folder / CONFIG} is {rooted!r:.40}. Set it to true or false."
            )
        if on:
            raise self._refusal(f"sets {on[0]} to {self.settings[on[0]]!r:.40}")

    def _refusal(self, what: str) -> InputError:
        return InputError(
            f"The adapter in {self.folder} {what}, and qtool merges only plain LoRA and rsLoRA. "
            "Merge it with the tool that trained it, and name the result."
        )

    def record(self) -> dict[str, str]:
        with self.file.open("rb") as stream:
            digest = hashlib.file_digest(stream, lambda: hashlib.sha256((self.folder / CONFIG).read_bytes()))
        return {"name": self.folder.resolve().name, "sha256": digest.hexdigest()}

    def _setting(self, module: str, key: str, pattern: str) -> float:
        patterns = self.settings.get(pattern) or {}
        value: Any
        if isinstance(patterns, dict):
            fitting = (v for p, v in patterns.items() if bounds.matches(rf"(.*\.)?({text_name(p)})$", module))
            value = next(fitting, self.settings.get(key))
        else:
            key, value = pattern, None
        if type(value) not in (int, float) or not abs(value) < 1e20:
            raise InputError(
                f"{key} in {self.folder / CONFIG} is missing or malformed. Use the file that training wrote."
            )
        return value

    def merged(self, tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> dict[str, Stored]:
        own, found = shards.header(self.file), dict(tensors)
        if meta.is_foreign(own):
            own = meta.reordered(meta.renamed(own), config)
        own = {
            re.sub(r"^base_model\.model\.|\.base_layer|\.modules_to_save(\.default)?", "", k): v
            for k, v in own.items()
        }
        own = text_part(own)
        factors: dict[str, dict[str, Stored]] = {}
        for name in PAIR:  # a tied pair parts where the adapter changes one of them
            if any(key.startswith(name.removesuffix("weight")) for key in own) and config.get(
                "tie_word_embeddings", True
            ):
                found |= {
                    each: found[other]
                    for each, other in (PAIR, PAIR[::-1])
                    if each not in found and other in found
                }
        for key, stored in own.items():
            if factor := _FACTOR.fullmatch(key):
                factors.setdefault(factor[1], {})[factor[3].lower()] = stored
            elif key not in found:
                raise self._refusal(f"holds {key}")
            elif key in PAIR and stored.shape[0] != found[key].shape[0]:
                raise self._refusal("resizes the vocabulary")
            elif stored.shape != found[key].shape:
                raise self._misfit(key)
            else:
                found[key] = stored  # it was trained whole
        if not factors:
            raise InputError(f"{self.file} holds no LoRA weights. Give --adapter the adapter's folder.")
        return found | {
            f"{m}.weight": self._sum(m, found.get(f"{m}.weight"), pair) for m, pair in factors.items()
        }

    def _misfit(self, name: str) -> InputError:
        return InputError(
            f"{name} of the adapter in {self.folder} does not fit this model. Name its own base model."
        )

    def _sum(self, module: str, base: Stored | None, pair: Mapping[str, Stored]) -> Stored:
        rank, table = self._setting(module, "r", "rank_pattern"), f"{module}.weight" == PAIR[0]
        if base is None or len(base.shape) != 2 or base.dtype not in FLOATS:
            raise self._misfit(module)
        outputs, inputs = base.shape[::-1] if table else base.shape
        if {key: stored.shape for key, stored in pair.items()} != {"a": (rank, inputs), "b": (outputs, rank)}:
            raise self._misfit(module)
        gain = self._setting(module, "lora_alpha", "alpha_pattern") / rank ** (
            0.5 if self.settings.get("use_rslora") else 1
        )

        def fetch(rows: slice) -> Tensor:
            a, b = (pair[key].read(torch.float32) for key in "ab")
            if not (a.isfinite().all() and b.isfinite().all()):
                raise InputError(
                    f"{module} in {self.file} holds NaN or infinite values. Use an earlier save."
                )
            left, right = (a.T, b.T) if table else (b, a)
            return base.read(torch.float32, rows).addmm_(left[rows], right, alpha=gain)

        return replace(base, fetch=fetch)
