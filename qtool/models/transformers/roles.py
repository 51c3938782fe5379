"""Which of a model's matrices stay float, by what each does. The plan gives users these words."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn
from transformers.pytorch_utils import Conv1D

from qtool.models.surplus import NOT_FOR_TEXT
from qtool.models.transformers.experts import Experts
from qtool.models.transformers.probe import Probe

ROUTER = "router"
INDEXER = "indexer of sparse attention"
GATE = "gate"
CONVOLUTION = "convolution"
STATE = "state parameter"
TABLE = "table"
OUTSIDE_BLOCKS = "matrix outside the blocks"
NOT_LOADED = "tensor that transformers does not load"
SHARED = "linear that blocks share"
READ_WHOLE = "linear whose weight the model's code rearranges"
CONVERTED = "linear that transformers converts as it loads"
TRANSPOSED = "transposed linear (Conv1D), which transformers cannot load quantized"
NOT_A_LINEAR = "matrix in a module of its own kind, not in a linear"

# These modules choose experts or tokens, so a small error changes the choice. transformers names them alike.
_CHOOSERS = {ROUTER: re.compile(r"Router|Gating$|MoEGate$"), INDEXER: re.compile("Indexer")}
_HEAD_COUNT = re.compile(r"(num|n)_\w*heads?")


class Roles:
    def __init__(self, probe: Probe, experts: Sequence[Experts], owners: Mapping[str, list[str]]) -> None:
        """`owners` has the paths of the modules that hold each tensor as it is stored."""
        self.probe = probe
        self.model = probe.skeleton.model
        self.owners = owners
        self.read_whole = set(probe.read_whole)
        self.tied = {name for pair in self.model.all_tied_weights_keys.items() for name in pair}
        self.choosers = self._in_choosers()
        self.choosers |= {name: ROUTER for each in experts for name in self._routers(each)}
        blocks = set(probe.blocks)
        visits = {(use.name, caller) for use in probe.uses for caller in use.callers if caller in blocks}
        self.block_counts = Counter(name for name, _ in visits)

    def role_of(self, name: str) -> str | None:
        """Return why a tensor of two or more dimensions stays float, or None if it can be quantized."""
        # A weight that transformers converts has no owner, and goes by its name in the modules.
        path = self.owners[name][0] if name in self.owners else name.rpartition(".")[0]
        if self.probe.is_in_listed_expert(path) and self._is_linear(name, path):
            return None
        if name not in self.probe.used:
            return NOT_FOR_TEXT
        if name in self.choosers:
            return self.choosers[name]
        if name in self.probe.looked_up:
            return TABLE
        module = self.model.get_submodule(path)
        if not isinstance(module, nn.Linear) or not name.endswith(".weight"):
            return self._role_beside_linears(name, module)
        if name not in self.owners:
            return CONVERTED
        if name in self.read_whole:
            return READ_WHOLE
        if name not in self.block_counts:
            return OUTSIDE_BLOCKS
        if self.block_counts[name] > 1 or len(self.owners[name]) > 1 or f"{path}.weight" in self.tied:
            return SHARED
        return GATE if self._is_gate(path, module) else None

    def _is_linear(self, name: str, path: str) -> bool:
        module = self.model.get_submodule(path)
        return name in self.owners and name.endswith(".weight") and isinstance(module, nn.Linear)

    def _role_beside_linears(self, name: str, module: nn.Module) -> str:
        if isinstance(module, nn.Conv1d | nn.Conv2d):
            return CONVOLUTION
        if isinstance(module, nn.Embedding):
            return TABLE
        if isinstance(module, Conv1D):
            return TRANSPOSED
        hidden = self.model.get_input_embeddings().weight.shape[1]
        is_large = self.probe.weights.blanks[name].numel() >= hidden**2
        return NOT_A_LINEAR if is_large or name in self.block_counts else STATE

    def _in_choosers(self) -> dict[str, str]:
        """Return the role of each matrix that a router's or an indexer's module multiplies by."""
        found = {}
        for use in self.probe.uses:
            classes = [type(self.model.get_submodule(path)).__name__ for path in use.callers]
            for role, pattern in _CHOOSERS.items():
                if any(map(pattern.search, classes)):
                    found[use.name] = role
        return found

    def _routers(self, experts: Experts) -> list[str]:
        """Return the last matrix before the experts that has a row for each, and all in its module."""
        names = [use.name for use in self.probe.uses]
        position = names.index(experts.path)
        callers = self.probe.uses[position].callers
        block = next(caller for caller in callers if caller in self.probe.blocks)
        earlier = [use for use in self.probe.uses[:position] if block in use.callers]
        blanks = self.probe.weights.blanks
        scoring = [use for use in earlier if use.name in blanks and len(blanks[use.name]) == experts.count]
        if not scoring:
            return []
        # The router's module is the outermost one around that matrix which is not around the experts too.
        own_modules = [path for path in scoring[-1].callers if path not in callers]
        beside = [use.name for use in earlier if own_modules and own_modules[0] in use.callers]
        return beside or [scoring[-1].name]

    def _is_gate(self, path: str, linear: nn.Linear) -> bool:
        """A gate has one output, or one or two for each head. It is tiny, and each of its errors is large."""
        parent = self.model.get_submodule(path.rpartition(".")[0])
        config = self.model.config.get_text_config(decoder=True)
        settings = [*vars(parent).items(), *vars(config).items()]
        heads = {value for key, value in settings if _HEAD_COUNT.fullmatch(key) and isinstance(value, int)}
        rows = linear.out_features
        is_narrow = 2 * rows <= linear.in_features
        return rows == 1 or (is_narrow and (rows in heads or rows / 2 in heads))
