"""Adapter: applies what an adapter holds to a base model's lazy tensors."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qtool.checkpoint import shards
from qtool.checkpoint.adapter import folders, kinds, tables, updates
from qtool.checkpoint.adapter.contents import AdapterContents, sort_tensors
from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.checkpoint.tensor_names import EMBEDDING, HEAD, PAIR
from qtool.errors import InputError
from qtool.formats.file_version import FileVersion
from qtool.formats.manifest import AdapterRecord
from qtool.formats.stored import FLOATS, Stored
from qtool.system.output import folder_of

_LLAMAS = ("llama", "granite", "smollm3")
# For each kind of branch, the field of config.json that gives it biases, and the families that read it.
_BIAS_FIELDS = {
    "self_attn": ("attention_bias", (*_LLAMAS, "qwen3", "gemma2", "gemma3_text")),
    "mlp": ("mlp_bias", _LLAMAS),
}
_LINEAR = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj")


class Adapter:
    """Opening one reads its settings and its header."""

    def __init__(self, path: Path) -> None:
        self.folder = folder_of(path)
        self.file = folders.weights_file(path)
        self.settings = AdapterSettings(self.folder)
        self._tensors = shards.find_tensors(self.file)
        self._versions = [FileVersion(self.folder / folders.CONFIG), FileVersion(self.file)]

    def record(self) -> AdapterRecord:
        digest = hashlib.sha256()
        for version in self._versions:
            with version.unchanged(), version.file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return AdapterRecord(name=self.folder.resolve().name, sha256=digest.hexdigest())

    def merge(
        self, base: Mapping[str, Stored], config: Mapping[str, Any], *, was_tied: bool = False
    ) -> tuple[dict[str, Stored], dict[str, Any]]:
        """The tensors that it changes or adds, and the entries of config.json that it changes.

        `was_tied` says that the model that was trained had a tied head, which quantizing may have parted.
        """
        contents = sort_tensors(self._tensors, self.settings, config)
        merged = dict(base)
        entries: dict[str, Any] = {}
        tied = False
        if any(name in PAIR for name in _weights_named(contents)):
            tied = was_tied or tables.is_tied(base, config)
            entries |= self._replace_tables(merged, contents, tied)
        for name, stored in (contents.originals | contents.copies).items():
            if name not in PAIR:
                self._check_fit(name, name in base and stored.shape == base[name].shape)
                merged[name] = stored
        for module, parts in contents.parts.items():
            if "lora_b_bias" in parts and f"{module}.bias" not in merged:
                entries |= self._add_biases(merged, module, config)
            if "lora_a" in parts and f"{module}.weight" not in contents.originals:
                self._repeat_init(merged, module, tied)
            own = {part: each for part, each in parts.items() if part != tables.TOKENS}
            self._update(merged, module, own | contents.shared)
        return {name: stored for name, stored in merged.items() if stored is not base.get(name)}, entries

    def _check_fit(self, name: str, fits: bool) -> None:
        if not fits:
            raise self.settings.misfit(name)

    def _matrix(self, tensors: Mapping[str, Stored], module: str) -> Stored:
        weight = tensors.get(f"{module}.weight")
        self._check_fit(module, weight is not None and len(weight.shape) == 2 and weight.dtype in FLOATS)
        return tensors[f"{module}.weight"]

    def _replace_tables(
        self, tensors: dict[str, Stored], contents: AdapterContents, tied: bool
    ) -> dict[str, Any]:
        """Returns the entries of config.json that change with them."""
        for name, other in (PAIR, PAIR[::-1]):
            if tied and other in tensors:
                tensors.setdefault(name, tensors[other])
        for name in PAIR:
            width = self._matrix(tensors, name.removesuffix(".weight")).shape[1:]
            saved = (each[name] for each in (contents.originals, contents.copies) if name in each)
            self._check_fit(name, all(table.shape[1:] == width for table in saved))
        before = tensors[EMBEDDING].shape[0]
        tensors |= tables.trained_tables(tensors, contents, self.settings, tied=tied)
        after = tensors[EMBEDDING].shape[0]
        return {} if after == before else {"vocab_size": after}

    def _add_biases(
        self, tensors: dict[str, Stored], module: str, config: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A config gives biases to all the linears of a kind of branch or to none, so the rest get zeros."""
        linear = _LINEAR.fullmatch(module)
        field, families = _BIAS_FIELDS[linear[1]] if linear else ("", ())
        if not linear or config.get("model_type") not in families:
            raise InputError(
                f"The adapter in {self.folder} sets lora_bias, which gives {module} a bias that a "
                f"{config.get('model_type')} model cannot hold. Train it without, or run it with PEFT."
            )
        for name, weight in list(tensors.items()):
            sibling = _LINEAR.fullmatch(name.removesuffix(".weight"))
            if sibling and sibling[1] == linear[1]:
                tensors[f"{sibling[0]}.bias"] = updates.zero_bias(weight)
        return {field: True}

    def _repeat_init(self, tensors: dict[str, Stored], module: str, tied: bool) -> None:
        """PiSSA and OLoRA take a part out of each adapted linear, as PEFT does again when it loads one."""
        name = f"{module}.weight"
        if self.settings.init not in ("pissa", "olora") or name == EMBEDDING:
            return
        if tied and name == HEAD:
            raise InputError(
                f"init_lora_weights of the adapter in {self.folder} changed the tied embedding, which it "
                "does not hold. Save it again with save_embedding_layers=True."
            )
        weight = self._matrix(tensors, module)
        rank = self.settings.rank(module)
        if self.settings.init == "pissa":
            tensors[name] = updates.pissa_residual(weight, rank)
        else:
            tensors[name] = updates.olora_residual(weight, rank, self.settings.scaling(module))

    def _update(self, tensors: dict[str, Stored], module: str, parts: Mapping[str, Stored]) -> None:
        if not parts:
            self._check_fit(module, f"{module}.weight" in PAIR)
            return
        target = kinds.Target(
            module=module,
            weight=self._matrix(tensors, module),
            bias=tensors.get(f"{module}.bias"),
            parts=parts,
            settings=self.settings,
        )
        tensors |= kinds.updated(target)


def _weights_named(contents: AdapterContents) -> list[str]:
    return [*contents.originals, *contents.copies, *(f"{module}.weight" for module in contents.parts)]
