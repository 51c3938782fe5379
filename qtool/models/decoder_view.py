"""A checkpoint under the names that qtool's decoder has, for a family that transformers' modules quantize.

The decoder's names are those of the text model alone, with each expert's linears apart. The *outer* names are
those that a `TransformersModel` has for the same tensors, by which a plan and a manifest go.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from qtool.checkpoint.fused_experts import split_fused
from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.tensor_names import EMBEDDING_AND_HEAD
from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.models.config import DecoderConfig
from qtool.models.families.viewed import ViewedFamily
from qtool.models.families.wrappers import WRAPPERS, text_config_of
from qtool.models.linears import InputGroup, Role
from qtool.models.mixers import Experts
from qtool.models.outline import ExpertsOutline, Outline
from qtool.models.pretrained import MISMATCH_REMEDY
from qtool.models.structure import all_branches, float32_names, outline_of, tensor_shapes
from qtool.models.surplus import is_draft

# These are the places where transformers finds a text model, within a wrapper or alone.
_DECODER_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_HEAD = re.compile(r"(language_model\.)?(?=lm_head\.)")
_EXPERTS = ".experts."


class DecoderView:
    def __init__(self, stored: Checkpoint, config: DecoderConfig, family: ViewedFamily) -> None:
        """`stored` has the tensors under their stored names."""
        self.family = family
        self._stored = stored
        self.towers: list[str] = []
        """The tensors of the towers, which keep their stored names."""
        self.unread: list[str] = []
        """The tensors that the family is known to store and never to read, which the view leaves out."""
        self._stored_names: dict[str, str] = {}
        self._find_names(config)

        splits: dict[str, Mapping[str, Stored]] = {name: {} for name in self.unread}
        for branch in all_branches(config):
            if isinstance(branch.mixer, Experts):
                splits |= self._split_experts(branch.mixer)
        renames = {stored_name: name for name, stored_name in self._stored_names.items()}
        for stored_name, parts in splits.items():
            for name in parts:
                self._add(name, stored_name)
        self.checkpoint = stored.rearranged(renames, splits)
        self.checkpoint.config = text_config_of(stored.config)
        self.checkpoint.as_stored = frozenset(float32_names(config))

    def outer_name(self, name: str) -> str:
        """Return what a `TransformersModel` calls one of the view's tensors."""
        if name in EMBEDDING_AND_HEAD or name not in self._stored_names:
            return name
        stored_name = self._stored_names[name]
        if _EXPERTS not in name:
            return stored_name
        # Granite has a module for each fused weight, in the place of one for all the experts.
        is_in_experts = _EXPERTS in stored_name
        parent = stored_name.partition(_EXPERTS)[0] if is_in_experts else stored_name.rsplit(".", 2)[0]
        return parent + name[name.index(_EXPERTS) :]

    def _find_names(self, config: DecoderConfig) -> None:
        stored = self._stored
        is_wrapped = stored.config["model_type"] in WRAPPERS
        prefix = _decoder_prefix(stored)
        expected = dict(tensor_shapes(config))
        for stored_name in stored:
            if head := _HEAD.match(stored_name):
                name = stored_name[head.end() :]
            elif stored_name.startswith(prefix):
                name = self.family.respelled(f"model.{stored_name.removeprefix(prefix)}")
                if self.family.unread and name not in expected and re.search(self.family.unread, name):
                    self.unread.append(stored_name)
                    continue
            else:
                if is_wrapped and not is_draft(stored.config, stored_name, config.layers):
                    self.towers.append(stored_name)
                name = stored_name
            self._add(name, stored_name)

    def _add(self, name: str, stored_name: str) -> None:
        if name in self._stored_names:
            raise InputError(
                f"{self._stored.folder} holds both {self._stored_names[name]} and {stored_name}, and either "
                f"could be {name}. Save the model again with only the one that is meant."
            )
        self._stored_names[name] = stored_name

    def _split_experts(self, mixer: Experts) -> dict[str, Mapping[str, Stored]]:
        """Return the parts of each tensor in which the checkpoint fuses these experts, by its stored name."""
        splits: dict[str, Mapping[str, Stored]] = {}
        in_groups, out_groups = zip(*mixer.expert_groups, strict=True)
        for leaf, groups in (("gate_up_proj", in_groups), ("down_proj", out_groups)):
            for suffix, kind in (("", "weight"), ("_bias", "bias")):
                stored_name = self._stored_names.get(f"{mixer.name}{_EXPERTS}{leaf}{suffix}")
                if stored_name and stored_name not in self._stored.schemes:
                    splits[stored_name] = self._split(stored_name, groups, kind)
        return splits

    def _split(self, stored_name: str, groups: Collection[InputGroup], kind: str) -> dict[str, Stored]:
        first = next(iter(groups))
        interleaved = self.family.interleaved_experts
        transposed = interleaved and kind == "weight"
        shape = [sum(first.rows_by_module.values())]
        if kind == "weight":
            shape.insert(0 if transposed else 1, first.width)
        fused = self._stored.entry(stored_name)
        if fused.shape != (len(groups), *shape):
            raise InputError(
                f"{stored_name} in {self._stored.folder} is {list(fused.shape)}, "
                f"not {[len(groups), *shape]}. {MISMATCH_REMEDY}"
            )
        names = [[f"{module}.{kind}" for module in group.rows_by_module] for group in groups]
        return split_fused(fused, names, transposed=transposed, interleaved=interleaved)


def view_outline(config: DecoderConfig) -> Outline:
    """Return the decoder's outline, with its modules of experts and its routers."""
    experts = []
    for branch in all_branches(config):
        if isinstance(branch.mixer, Experts):
            groups = [group for pair in branch.mixer.expert_groups for group in pair]
            linears = tuple(module for group in groups for module in group.rows_by_module)
            shape = (branch.mixer.intermediate, config.hidden)
            experts.append(ExpertsOutline(linears, shape, loads_apart=True, float_apart=True))
    outline = outline_of(config)
    routers = {
        name: linear.role.value for name, linear in outline.linears.items() if linear.role == Role.ROUTER
    }
    return replace(outline, experts=tuple(experts), left_float=routers)


def _decoder_prefix(names: Collection[str]) -> str:
    for prefix in _DECODER_PREFIXES:
        if any(name.startswith(f"{prefix}layers.0.") for name in names):
            return prefix
    return "model."
