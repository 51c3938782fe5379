"""A block's experts as ordinary linears, however the checkpoint stores them.

transformers holds a block's experts in two weights of three dimensions, `gate_up_proj` and `down_proj`.
A checkpoint either has them *fused* like that, or has each expert's linears *apart*. qtool always sees them
apart, under the names that servers expect, such as `experts.7.gate_proj`.
"""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from qtool.checkpoint.fused_experts import split_fused
from qtool.checkpoint.reader import Checkpoint
from qtool.formats.stored import Stored
from qtool.models.linears import InputGroup, LinearInfo, Role
from qtool.models.outline import ExpertsOutline
from qtool.models.transformers.bindings import Bindings
from qtool.models.transformers.lazy import Joined, Stacked
from qtool.numerics.weight import Weight

# Each spelling gives the names of an expert's linears, by the fused weight that holds them.
_SPELLINGS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)},
)
_STACKING = {"MergeModulelist", "Concatenate", "Transpose"}


@dataclass(frozen=True)
class FusedWeight:
    """One of transformers' fused weights or biases, and the tensors as which qtool sees it."""

    name: str
    """Its name in transformers' modules."""
    stacked: Stacked
    part_shape: tuple[int, ...]
    saved_name: str | None
    """The name under which a folder holds it while it is float, or None if it stays apart."""
    saved_transposed: bool = False
    """Whether each expert is then stored as [inputs, outputs]."""

    def split(self, stored: Stored) -> dict[str, Stored]:
        """Return a view of each linear's rows in the fused tensor."""
        experts = self.stacked.experts
        names = [joined.names for joined in experts]
        interleaved = experts[0].interleaved
        return split_fused(stored, names, transposed=self.saved_transposed, interleaved=interleaved)

    def fuse(self, weights: MutableMapping[str, Weight]) -> None:
        """Replace the float parts in `weights` by the one tensor that `split` would take apart."""

        def take(name: str) -> Tensor:
            weight = weights.pop(name)
            assert isinstance(weight, Tensor)
            return weight

        assert self.saved_name
        experts = [replace(expert, transposed=self.saved_transposed) for expert in self.stacked.experts]
        weights[self.saved_name] = torch.stack([expert.values(take) for expert in experts])


@dataclass(frozen=True)
class Experts:
    """One module of routed experts."""

    path: str
    """The module's name in transformers."""
    in_proj: FusedWeight
    """The gate and up projections, or only the latter."""
    out_proj: FusedWeight
    biases: tuple[FusedWeight, ...]
    loads_apart: bool
    """Whether transformers can load these experts from separate linears, as it must if they are quantized."""
    respelled: Mapping[str, str]
    """The stored name of each linear's weight that the checkpoint spells otherwise than loaders do."""

    @property
    def count(self) -> int:
        return len(self.in_proj.stacked.experts)

    @property
    def fused_weights(self) -> tuple[FusedWeight, ...]:
        return (self.in_proj, self.out_proj, *self.biases)

    def outline(self) -> ExpertsOutline:
        names = [*self.in_proj.stacked.names, *self.out_proj.stacked.names]
        hidden, inner = self.out_proj.part_shape
        return ExpertsOutline(
            linears=tuple(name.removesuffix(".weight") for name in names),
            shape=(inner, hidden),
            loads_apart=self.loads_apart,
            float_apart=self.out_proj.saved_name is None,
        )

    def groups(self, expert: int, block: int) -> tuple[InputGroup, InputGroup]:
        """Return one expert's two input groups, which have no producer yet."""

        def group(name: str, fused: FusedWeight, roles: list[Role]) -> InputGroup:
            names = fused.stacked.experts[expert].names
            rows, width = fused.part_shape
            linears = [
                LinearInfo(name.removesuffix(".weight"), (rows, width), role, block=block, expert=expert)
                for name, role in zip(names, roles[-len(names) :], strict=True)
            ]
            return InputGroup(name, tuple(linears), bias=bool(self.biases))

        return (
            group("in_proj", self.in_proj, [Role.GATE, Role.UP]),
            group("out_proj", self.out_proj, [Role.DOWN]),
        )

    def arrange_for_saving(self, weights: MutableMapping[str, Weight]) -> None:
        """Fuse the experts, if `weights` has them all as floats and they do not belong apart."""
        names = [name for fused in self.fused_weights for name in fused.stacked.names]
        if all(isinstance(weights.get(name), Tensor) for name in names):
            for fused in self.fused_weights:
                if fused.saved_name:
                    fused.fuse(weights)


def find_experts(bindings: Bindings, checkpoint: Checkpoint) -> list[Experts]:
    """Return the modules of experts that have transformers' usual form, and that the checkpoint fills."""
    found = []
    for path, module in bindings.model.named_modules():
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            experts = _ExpertsFinder(path, module, bindings, checkpoint).find()
            if experts:
                found.append(experts)
    return found


class _ExpertsFinder:
    def __init__(self, path: str, module: nn.Module, bindings: Bindings, checkpoint: Checkpoint) -> None:
        self.path = path
        self.module = module
        self.bindings = bindings
        self.checkpoint = checkpoint
        self.in_leaf = "gate_up_proj" if module.has_gate else "up_proj"
        self.prefix = self._stored_prefix()
        loadable = [spelling for spelling in _SPELLINGS if self._loads(spelling["down_proj"][0])]
        self.loads_apart = bool(loadable) or self._is_stacked_on_loading("down_proj")
        self.spelling = loadable[0] if loadable else _SPELLINGS[0]
        self.respelled: dict[str, str] = {}

    def find(self) -> Experts | None:
        leaves = [self.in_leaf, "down_proj"]
        if self.module.has_bias:
            leaves += [f"{leaf}_bias" for leaf in leaves]
        fused_weights = []
        for leaf in leaves:
            fused = self._fused_weight(leaf) if f"{self.path}.{leaf}" in self.bindings.weights else None
            if fused is None:
                return None
            fused_weights.append(fused)
        in_proj, out_proj, *biases = fused_weights
        return Experts(
            self.path,
            in_proj,
            out_proj,
            biases=tuple(biases),
            loads_apart=self.loads_apart,
            respelled=self.respelled,
        )

    def _stored_prefix(self) -> str:
        """Return what the checkpoint calls the module, or would call it."""
        if not self._is_stacked_on_loading("down_proj"):
            for stored in self.bindings.stored_names_of(f"{self.path}.down_proj"):
                if stored.endswith(".weight"):  # Granite has a module for each fused weight.
                    leaf = f".{self.path.rpartition('.')[2]}"
                    return stored.rsplit(".", 2)[0].removesuffix(leaf) + leaf
                return stored.rpartition(".")[0]
        for stored, target in self.bindings.unused.items():
            if target == f"{self.path}.0.down_proj.weight":
                return stored.removesuffix(".0.down_proj.weight")
        # transformers may rename only the fused weights, and not the module that holds them.
        prefix = self.bindings.renamed_for_saving(f"{self.path}.down_proj").rpartition(".")[0]
        return prefix if f"{prefix}.0.down_proj.weight" in self.bindings.unused else self.path

    def _loads(self, down: str) -> bool:
        target, _ = self.bindings.target_of(f"{self.prefix}.0.{down}.weight")
        return target == f"{self.path}.down_proj"

    def _is_stacked_on_loading(self, leaf: str) -> bool:
        conversion = self.bindings.converted.get(f"{self.path}.{leaf}")
        return conversion is not None and "MergeModulelist" in conversion.operations()

    def _fused_weight(self, leaf: str) -> FusedWeight | None:
        """Return None if the checkpoint holds the weight in a form that cannot be taken apart."""
        name = f"{self.path}.{leaf}"
        shape = tuple(self.bindings.weights[name].shape)
        is_bias = leaf.endswith("_bias")
        transposed = bool(self.module.is_transposed) and not is_bias
        names = self._part_names(leaf, count=shape[0])
        if len(names) != shape[0]:
            return None
        interleaved = not self.module.is_concatenated
        stacked = Stacked(
            tuple(Joined(each, interleaved=interleaved, transposed=transposed) for each in names)
        )
        rows, *width = shape[:0:-1] if transposed else shape[1:]
        fused = FusedWeight(name, stacked, part_shape=(rows // len(names[0]), *width), saved_name=None)

        self._find_respelled(leaf, names)
        stored_parts = [self.respelled.get(part, part) for part in fused.stacked.names]
        if all(self.checkpoint.shapes.get(part) == fused.part_shape for part in stored_parts):
            if self.loads_apart:
                return fused
            saved_name = self.bindings.renamed_for_saving(name)
            if not saved_name.endswith(".weight"):  # Only Granite's kind has a module for each fused weight.
                saved_name = f"{self.prefix}.{leaf}"
            return replace(fused, saved_name=saved_name, saved_transposed=transposed)

        stored_names = self.bindings.stored_names_of(name)
        conversion = self.bindings.converted.get(name)
        if len(stored_names) != 1 or (conversion and conversion.operations() != ["Transpose"]):
            return None
        stored_shape = self.checkpoint.shapes[stored_names[0]]
        is_turned = False
        if conversion:  # With `check_dims`, it turns a tensor only if that does not fit as it is.
            is_turned = stored_shape != shape or not vars(conversion.converter.operations[0])["check_dims"]
        if stored_shape != ((shape[0], *shape[:0:-1]) if is_turned else shape):
            return None
        return replace(fused, saved_name=stored_names[0], saved_transposed=transposed != is_turned)

    def _find_respelled(self, leaf: str, names: list[tuple[str, ...]]) -> None:
        """llm-compressor gives all experts the first spelling, even where loaders take only another."""
        for expert, parts in enumerate(names):
            for part, linear in zip(parts, _SPELLINGS[0].get(leaf, ()), strict=False):
                stored = f"{self.prefix}.{expert}.{linear}.weight"
                if part not in self.checkpoint and stored in self.checkpoint:
                    self.respelled[part] = stored

    def _part_names(self, leaf: str, count: int) -> list[tuple[str, ...]]:
        """Return the names of each expert's tensors in one fused weight."""
        if self._is_stacked_on_loading(leaf):
            conversion = self.bindings.converted[f"{self.path}.{leaf}"]
            is_plain = set(conversion.operations()) <= _STACKING
            return list(zip(*conversion.sources.values(), strict=False)) if is_plain else []
        suffix = "bias" if leaf.endswith("_bias") else "weight"
        linears = self.spelling[leaf.removesuffix("_bias")]
        return [
            tuple(f"{self.prefix}.{expert}.{linear}.{suffix}" for linear in linears)
            for expert in range(count)
        ]
