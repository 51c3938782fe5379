"""The view of a checkpoint that the rest of qtool sees, and what stands for each weight in it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qtool.checkpoint.reader import Checkpoint
from qtool.checkpoint.tensor_names import EMBEDDING, HEAD
from qtool.errors import InputError
from qtool.formats.stored import Stored
from qtool.models.pretrained import MISMATCH_REMEDY
from qtool.models.transformers.bindings import Bindings
from qtool.models.transformers.experts import find_experts
from qtool.models.transformers.lazy import Joined, Stacked


class Naming:
    """In the view, the embedding and the head have qtool's usual names, and the experts are apart.

    Every other tensor keeps its stored name. A weight that transformers converts as it loads has no tensor
    in the view, and goes by its name in transformers.
    """

    def __init__(self, model: PreTrainedModel, stored: Checkpoint) -> None:
        self.bindings = Bindings(model, stored)
        self.experts = find_experts(self.bindings, stored)
        self._ties = {**model.all_tied_weights_keys}
        self.tables = {
            EMBEDDING: _weight_name(model, model.get_input_embeddings(), "embedding"),
            HEAD: _weight_name(model, model.get_output_embeddings(), "head"),
        }
        """The names that transformers has for the embedding's weight and the head's."""
        self.tied = self.tables[EMBEDDING] in self._tied_to(self.tables[HEAD])
        self.saved_names = {usual: self._saved_name(name) for usual, name in self.tables.items()}
        """The names that a folder has for the same two."""
        self.checkpoint = stored.rearranged(self._renames(stored), self._splits(stored))

        self.sources: dict[str, Joined | Stacked] = {}
        """What stands for each weight, by its name in transformers. A buffer that is not stored has none."""
        self.blanks: dict[str, Tensor] = {}
        """A tensor on the meta device for each name that those use."""
        self.owners: dict[str, list[str]] = {}
        """The paths of the modules that hold each tensor of the view just as it is stored."""
        self.missing: set[str] = set()
        self._add_experts()
        self._add_other_weights()

    def _tied_to(self, name: str) -> list[str]:
        """Return the names of all the weights that are one with this one, itself first."""
        origin = self._ties.get(name, name)
        return [name, origin, *(target for target, source in self._ties.items() if source == origin)]

    def _saved_name(self, name: str) -> str:
        if name in self.bindings.converted:
            raise InputError(f"transformers converts {name} as it loads this model, which qtool cannot undo.")
        if self.tied and name == self.tables[HEAD]:  # Any third name for the two is the embedding's.
            return self.bindings.direct.get(name, name)
        others = [each for each in self._tied_to(name) if each == name or each not in self.tables.values()]
        return next((self.bindings.direct[each] for each in others if each in self.bindings.direct), name)

    def _renames(self, stored: Checkpoint) -> dict[str, str]:
        renames = {given: usual for experts in self.experts for usual, given in experts.respelled.items()}
        for usual, saved in self.saved_names.items():
            if usual in stored and usual not in self.saved_names.values():
                raise InputError(
                    f"{stored.folder} holds {usual}, which is not what this model calls {saved}."
                )
            if saved in stored:
                renames.setdefault(saved, usual)
        return renames

    def _splits(self, stored: Checkpoint) -> dict[str, Mapping[str, Stored]]:
        return {
            fused.saved_name: fused.split(stored.entry(fused.saved_name))
            for experts in self.experts
            for fused in experts.fused_weights
            if fused.saved_name and fused.saved_name in stored
        }

    def _add_experts(self) -> None:
        for experts in self.experts:
            for fused in experts.fused_weights:
                self.sources[fused.name] = fused.stacked
                self.blanks |= dict.fromkeys(
                    fused.stacked.names, torch.empty(fused.part_shape, device="meta")
                )

    def _add_other_weights(self) -> None:
        buffers = dict(self.bindings.model.named_buffers(remove_duplicate=False))
        for name, blank in self.bindings.weights.items():
            if name in self.sources:
                continue
            in_view = self._name_in_view(name)
            if in_view is None and name in buffers:
                continue
            if in_view is None:
                self.missing.add(name)
            elif name not in self.bindings.converted:
                self.owners.setdefault(in_view, []).append(name.rpartition(".")[0])
                self._check_shape(in_view, blank)
            self.sources[name] = Joined((in_view or name,))
            self.blanks[in_view or name] = blank

    def _name_in_view(self, name: str) -> str | None:
        """Return None if the checkpoint lacks the weight."""
        if name in self.bindings.converted:
            return name
        for each in self._tied_to(name):
            for usual, table in self.tables.items():
                is_stored = usual in self.checkpoint or (
                    self.tied and any(other in self.checkpoint for other in self.tables)
                )
                if each == table and is_stored:
                    return usual
            if self.bindings.direct.get(each) in self.checkpoint:
                return self.bindings.direct[each]
        return None

    def _check_shape(self, name: str, blank: Tensor) -> None:
        found = self.checkpoint.shapes.get(name, blank.shape)
        if tuple(found) != tuple(blank.shape):
            raise InputError(
                f"{self.saved_names.get(name, name)} in {self.checkpoint.folder} is {list(found)}, "
                f"not {list(blank.shape)}. {MISMATCH_REMEDY}"
            )


def _weight_name(model: PreTrainedModel, module: nn.Module | None, kind: str) -> str:
    for path, each in model.named_modules():
        if each is module and isinstance(getattr(module, "weight", None), Tensor):
            return f"{path}.weight"
    raise InputError(
        f"This {model.config.model_type} model has no single {kind} for the tokens of a text, "
        "so qtool can neither calibrate it nor measure what it loses."
    )
