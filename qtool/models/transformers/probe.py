"""One run of a model on a few tokens and made-up weights, which shows what its code does with each weight."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from qtool.errors import InputError
from qtool.models.transformers.forward_pass import ModuleCall
from qtool.models.transformers.made_up import MadeUpWeights
from qtool.models.transformers.replay import Recordings, Replay
from qtool.models.transformers.skeleton import Skeleton

_CPU = torch.device("cpu")
_IDS = (7, 10, 13, 16, 19)


@dataclass(frozen=True)
class Use:
    """One product with a matrix, or one call of a module of experts."""

    name: str
    """The matrix's name, or the module's path."""
    x: Tensor
    callers: tuple[str, ...]
    """The paths of the modules that were running, from the outermost one."""


class _Observer(Replay):
    def __init__(self, weights: MadeUpWeights, *, record: Collection[str], experts: Collection[str]) -> None:
        super().__init__(weights, {}, device=_CPU, record=record)
        self.experts = experts
        self.uses: list[Use] = []
        self.read_whole: list[str] = []
        self.looked_up: list[str] = []
        self.calls: Counter[str] = Counter()
        self._callers: list[str] = []

    def tensor(self, name: str) -> Tensor:
        self.read_whole.append(name)
        return super().tensor(name)

    def linear(self, name: str, x: Tensor) -> Tensor:
        self.uses.append(Use(name, x.clone(), tuple(self._callers)))
        return super().linear(name, x)

    def rows(self, name: str, ids: Tensor) -> Tensor:
        self.looked_up.append(name)
        return super().rows(name, ids)

    def call(self, call: ModuleCall) -> Any:
        self.calls[call.path] += 1
        self._callers.append(call.path)
        if call.path in self.experts:
            self.uses.append(Use(call.path, call.tensors()[0].clone(), tuple(self._callers)))
        output = super().call(call)
        self._callers.pop()
        return output


class Probe:
    def __init__(
        self, skeleton: Skeleton, blanks: Mapping[str, Tensor], *, vocab_size: int, experts: Collection[str]
    ) -> None:
        """`blanks` has each weight's shape and dtype, and `experts` has the paths of those modules."""
        self.skeleton = skeleton
        self.weights = MadeUpWeights(blanks)
        self.ids = torch.tensor([_IDS]) % vocab_size
        listed = _listed_modules(skeleton.model)
        observer = _Observer(self.weights, record=listed, experts=experts)
        logits = skeleton.run(self.ids, observer)
        assert logits is not None
        self.logits = logits
        self.uses = observer.uses
        self.read_whole = list(dict.fromkeys(observer.read_whole))
        """The weights whose values the code needed, in the order in which it first did."""
        self.looked_up = set(observer.looked_up)
        self.calls = observer.calls
        """How often each module ran, in the order in which they first did."""
        self.blocks = self._find_blocks(listed)
        """The blocks' paths, in the order in which they run."""
        self.recordings = {block: observer.recordings[block] for block in self.blocks}
        self.expert_lists = self._find_expert_lists()
        """The paths of the lists in which each expert is a module, as in some checkpoints' own code."""

    @cached_property
    def used(self) -> set[str]:
        """The names of all the weights that a text needs, but for experts that these tokens missed."""
        return {use.name for use in self.uses} | set(self.read_whole) | self.looked_up

    def is_in_listed_expert(self, path: str) -> bool:
        return any(path.startswith(f"{experts}.") for experts in self.expert_lists)

    def before(self, index: int) -> Recordings:
        """Return the recordings of the blocks before this one."""
        return {block: self.recordings[block] for block in self.blocks[:index]}

    def _find_blocks(self, listed: Mapping[str, str]) -> list[str]:
        """The blocks are the members of the list of modules that holds most of the weights that ran."""
        ran = [path for path in self.calls if path in listed]
        weights_by_list: Counter[str] = Counter()
        for path in ran:
            module = self.skeleton.model.get_submodule(path)
            if any(module.children()):
                weights_by_list[listed[path]] += sum(weight.numel() for weight in module.parameters())
        if not weights_by_list:
            raise InputError("This model has no list of blocks, so it cannot be quantized a block at a time.")
        [(largest, _)] = weights_by_list.most_common(1)
        return [path for path in ran if listed[path] == largest]

    def _find_expert_lists(self) -> list[str]:
        """Experts are alike, and some of them get only a part of the tokens, or none.

        A list that blocks share holds no experts. Each block uses its own member, as in Zamba 2.
        """
        tied = [name for pair in self.skeleton.model.all_tied_weights_keys.items() for name in pair]
        tokens = {caller: use.x.shape[:-1].numel() for use in self.uses for caller in use.callers}
        found = []
        for block in self.blocks:
            for path, module in self.skeleton.model.get_submodule(block).named_modules(prefix=block):
                if isinstance(module, nn.ModuleList) and len(set(map(type, module))) == 1:
                    counts = [tokens.get(f"{path}.{index}", 0) for index in range(len(module))]
                    is_shared = any(name.startswith(f"{path}.") for name in tied)
                    if any(counts) and min(counts) < self.ids.numel() and not is_shared:
                        found.append(path)
        return found


def _listed_modules(model: nn.Module) -> dict[str, str]:
    """Return the path of each outermost list of modules, by the paths of its members."""
    listed: dict[str, str] = {}
    lists: list[str] = []
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not path.startswith(tuple(lists)):
            lists.append(f"{path}.")
            listed |= {f"{path}.{name}": path for name, _ in module.named_children()}
    return listed
