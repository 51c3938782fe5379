"""What decides, during one run of a skeleton, where its weights come from and which of its modules run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class ModuleCall:
    """A call that the model's code makes to one of its modules."""

    path: str
    """The module's name in transformers."""
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        """Return the arguments that are tensors, in order."""
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor)]


class ForwardPass(ABC):
    """A weight's `name` is that of `Naming`'s view, with `.weight`. Each expert's linears have their own."""

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """Return all of a weight, in the skeleton's dtype unless it holds integers."""

    def linear(self, name: str, x: Tensor) -> Tensor:
        """Return x W' for the matrix W, without any bias."""
        return F.linear(x, self.tensor(name))

    def rows(self, name: str, ids: Tensor) -> Tensor:
        """Return the rows of a table that `ids` name."""
        return self.tensor(name)[ids]

    def call(self, call: ModuleCall) -> Any:
        """Return a module's output."""
        return call.run()


class Stop(Exception):
    """A pass raises this to end the run, once it has seen what it wanted."""
