"""Running one part of a model by replaying what its earlier modules gave before.

Every run starts at the model's own `forward`, so that its own code makes the masks, the rotary tables and
whatever else a block is given. A module that has a recording is not run again.
"""

from collections.abc import Callable, Collection, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtool.models.transformers.forward_pass import ForwardPass, ModuleCall, Stop
from qtool.models.transformers.nested import map_tensors


class Recording(NamedTuple):
    """What one call of a module did. A tensor on the meta device has been forgotten."""

    output: Any
    writes: dict[int | str, dict[Any, Any]]
    """What it put in each dictionary that it was given, as when Gemma 4 shares keys with later blocks."""

    def without_output(self) -> "Recording":
        return Recording(map_tensors(lambda tensor: tensor.to("meta"), self.output), self.writes)


Recordings = dict[str, Recording]
"""One sequence's recordings, by their modules' paths."""


class Replay(ForwardPass):
    """A pass that plays the recordings that it has, and adds those that it is asked for.

    If a module is called several times in a run, only its first call is played or recorded.
    """

    def __init__(
        self,
        weights: ForwardPass,
        recordings: Recordings,
        *,
        device: torch.device,
        record: Collection[str] = (),
        until: str | None = None,
        keep: Callable[[Tensor], Tensor] = torch.clone,
    ) -> None:
        """The run stops after the module `until`. `keep` copies a tensor for a recording."""
        self.weights = weights
        self.recordings = recordings
        self.device = device
        self.record = record
        self.until = until
        self.keep = keep
        self._called: set[str] = set()

    def tensor(self, name: str) -> Tensor:
        return self.weights.tensor(name)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.weights.linear(name, x)

    def rows(self, name: str, ids: Tensor) -> Tensor:
        return self.weights.rows(name, ids)

    def call(self, call: ModuleCall) -> Any:
        if call.path in self._called:
            return call.run()
        self._called.add(call.path)
        if call.path in self.recordings:
            output = self._play(call)
        elif call.path in self.record:
            output = self._record(call)
        else:
            output = call.run()
        if call.path == self.until:
            raise Stop
        return output

    def _play(self, call: ModuleCall) -> Any:
        output, writes = map_tensors(self._restored, self.recordings[call.path])
        dictionaries = _dictionaries(call)
        for argument, items in writes.items():
            dictionaries[argument].update(items)
        return output

    def _restored(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor.to(self.device, copy=True)  # The model's code may change it in place.
        # The probe has shown that nothing reads a forgotten tensor. If anything did, NaN would give it away.
        filler = torch.nan if tensor.is_floating_point() else 0
        return torch.full((), filler, dtype=tensor.dtype, device=self.device).expand_as(tensor)

    def _record(self, call: ModuleCall) -> Any:
        dictionaries = _dictionaries(call)
        before = {argument: dict(dictionary) for argument, dictionary in dictionaries.items()}
        output = call.run()
        writes = {
            argument: {key: item for key, item in dictionary.items() if before[argument].get(key) is not item}
            for argument, dictionary in dictionaries.items()
        }
        self.recordings[call.path] = map_tensors(self.keep, Recording(output, writes))
        return output


def _dictionaries(call: ModuleCall) -> dict[int | str, MutableMapping[Any, Any]]:
    """Return the arguments that are dictionaries, by their positions or keywords."""
    arguments: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    return {argument: value for argument, value in arguments if isinstance(value, MutableMapping)}
