"""Adapter: applies what an adapter holds to a base model's lazy tensors."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qtool.checkpoint import discovery, tensor_names
from qtool.checkpoint.adapter import embeddings, folders, kinds, updates
from qtool.checkpoint.adapter.contents import AdapterContents, sort_tensors, sort_whole_models_tensors
from qtool.checkpoint.adapter.settings import AdapterSettings
from qtool.checkpoint.tensor_names import EMBEDDING, EMBEDDING_AND_HEAD, HEAD
from qtool.errors import InputError
from qtool.formats.file_version import FileVersion
from qtool.formats.manifest import AdapterRecord
from qtool.formats.stored import FLOATS, Stored
from qtool.system.output import folder_of

_LLAMAS = ("llama", "granite", "smollm3")
# A field of config.json gives biases to each kind of branch, but only some families read it.
_BIAS_FIELDS = {"self_attn": "attention_bias", "mlp": "mlp_bias"}
_FAMILIES_WITH_BIASES = {"self_attn": (*_LLAMAS, "qwen3", "gemma2", "gemma3_text"), "mlp": _LLAMAS}
_LINEAR = re.compile(r"model\.layers\.\d+\.(?P<branch>self_attn|mlp)\.\w+_proj")


class Adapter:
    """An adapter on disk. Opening one reads its settings and its header, and no weights."""

    def __init__(self, path: Path) -> None:
        self.folder = folder_of(path)
        self.file = folders.weights_file(path)
        self.settings = AdapterSettings(self.folder)
        self._tensors = discovery.find_tensors(self.file)
        self._versions = [FileVersion(self.folder / folders.CONFIG), FileVersion(self.file)]

    def record(self) -> AdapterRecord:
        """Return the name and the hash by which a manifest knows this adapter."""
        digest = hashlib.sha256()
        for version in self._versions:
            with version.unchanged(), version.file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return AdapterRecord(name=self.folder.resolve().name, sha256=digest.hexdigest())

    def merge(
        self, base: Mapping[str, Stored], config: Mapping[str, Any], *, was_tied: bool = False
    ) -> tuple[dict[str, Stored], dict[str, Any]]:
        """Return the tensors that the adapter changes or adds, and the entries of config.json that change.

        `was_tied` says that the model that was trained had a tied head, which quantizing may have untied.
        """
        return self._merge(
            sort_tensors(self._tensors, self.settings, config), base, config, was_tied=was_tied
        )

    def merge_whole_model(
        self, base: Mapping[str, Stored], config: Mapping[str, Any], *, tied: bool
    ) -> tuple[dict[str, Stored], dict[str, Any]]:
        """Do as `merge` does, for a model that keeps its stored names and may have towers.

        `tied` says whether its config ties the head, by a setting or by its family's default.
        """
        stored_names = {tensor_names.flat_name(name): name for name in base}
        if stored_names.get(EMBEDDING, "").startswith("language_model."):
            stored_names.setdefault(HEAD, f"language_model.{HEAD}")
        flat = {tensor_names.flat_name(name): stored for name, stored in base.items()}
        contents = sort_whole_models_tensors(self._tensors, self.settings)
        changed, entries = self._merge(
            contents, flat, {**config, "tie_word_embeddings": tied}, was_tied=False
        )
        if entries and isinstance(config.get("text_config"), dict):
            entries = {"text_config": config["text_config"] | entries}
        return {stored_names.get(name, name): stored for name, stored in changed.items()}, entries

    def _merge(
        self, contents: AdapterContents, base: Mapping[str, Stored], config: Mapping[str, Any], was_tied: bool
    ) -> tuple[dict[str, Stored], dict[str, Any]]:
        merged = dict(base)
        entries: dict[str, Any] = {}
        tied = False
        if any(name in EMBEDDING_AND_HEAD for name in _weights_named(contents)):
            tied = was_tied or embeddings.is_tied(base, config)
            entries |= self._replace_embeddings(merged, contents, tied)
        for name, stored in (contents.originals | contents.copies).items():
            if name not in EMBEDDING_AND_HEAD:
                self._check_fit(name, name in base and stored.shape == base[name].shape)
                merged[name] = stored
        for module, parts in contents.parts.items():
            if "lora_b_bias" in parts and f"{module}.bias" not in merged:
                entries |= self._add_biases(merged, module, config)
            if "lora_a" in parts and f"{module}.weight" not in contents.originals:
                self._repeat_init(merged, module, tied)
            factors = {part: stored for part, stored in parts.items() if part != embeddings.TRAINED_ROWS}
            self._update(merged, module, factors | contents.shared)
        changed = {name: stored for name, stored in merged.items() if stored is not base.get(name)}
        return changed, entries

    def _check_fit(self, name: str, fits: bool) -> None:
        if not fits:
            raise self.settings.misfit(name)

    def _matrix(self, tensors: Mapping[str, Stored], module: str) -> Stored:
        """Return a module's weight, which must be a matrix of floats."""
        weight = tensors.get(f"{module}.weight")
        self._check_fit(module, weight is not None and len(weight.shape) == 2 and weight.dtype in FLOATS)
        return tensors[f"{module}.weight"]

    def _replace_embeddings(
        self, tensors: dict[str, Stored], contents: AdapterContents, tied: bool
    ) -> dict[str, Any]:
        """Put the trained embedding and head in `tensors`, and return the config's entries that change."""
        if tied and HEAD in tensors:
            tensors.setdefault(EMBEDDING, tensors[HEAD])
        if tied and EMBEDDING in tensors:
            tensors.setdefault(HEAD, tensors[EMBEDDING])
        for name in EMBEDDING_AND_HEAD:
            width = self._matrix(tensors, name.removesuffix(".weight")).shape[1:]
            for saved in (contents.originals, contents.copies):
                if name in saved:
                    self._check_fit(name, saved[name].shape[1:] == width)
        before = tensors[EMBEDDING].shape[0]
        tensors |= embeddings.trained_embeddings(tensors, contents, self.settings, tied=tied)
        after = tensors[EMBEDDING].shape[0]
        return {} if after == before else {"vocab_size": after}

    def _add_biases(
        self, tensors: dict[str, Stored], module: str, config: Mapping[str, Any]
    ) -> dict[str, Any]:
        """A config gives biases to all the linears of a kind of branch or to none, so the rest get zeros."""
        linear = _LINEAR.fullmatch(module)
        if not linear or config.get("model_type") not in _FAMILIES_WITH_BIASES[linear["branch"]]:
            raise InputError(
                f"The adapter in {self.folder} sets lora_bias, which gives {module} a bias that a "
                f"{config.get('model_type')} model cannot hold. Train it without, or run it with PEFT."
            )
        for name, weight in list(tensors.items()):
            sibling = _LINEAR.fullmatch(name.removesuffix(".weight"))
            if sibling and sibling["branch"] == linear["branch"]:
                tensors[f"{sibling[0]}.bias"] = updates.zero_bias(weight)
        return {_BIAS_FIELDS[linear["branch"]]: True}

    def _repeat_init(self, tensors: dict[str, Stored], module: str, tied: bool) -> None:
        """PiSSA and OLoRA take a part out of each adapted linear, as PEFT does again when it loads one."""
        name = f"{module}.weight"
        if not self.settings.init_changes_base or name == EMBEDDING:
            return
        if tied and name == HEAD:
            raise InputError(
                f"init_lora_weights of the adapter in {self.folder} changed the tied embedding, which it "
                "does not hold. Save it again with save_embedding_layers=True."
            )
        weight = self._matrix(tensors, module)
        rank = self.settings.rank(module)
        if self.settings.config.init_lora_weights == "pissa":
            tensors[name] = updates.pissa_residual(weight, rank)
        else:
            tensors[name] = updates.olora_residual(weight, rank, self.settings.scaling(module))

    def _update(self, tensors: dict[str, Stored], module: str, parts: Mapping[str, Stored]) -> None:
        if not parts:
            self._check_fit(module, f"{module}.weight" in EMBEDDING_AND_HEAD)
            return
        adapted = kinds.AdaptedModule(
            name=module,
            weight=self._matrix(tensors, module),
            bias=tensors.get(f"{module}.bias"),
            parts=parts,
            settings=self.settings,
        )
        tensors |= kinds.updated(adapted)


def _weights_named(contents: AdapterContents) -> list[str]:
    return [*contents.originals, *contents.copies, *(f"{module}.weight" for module in contents.parts)]
