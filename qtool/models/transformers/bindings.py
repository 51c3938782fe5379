"""Which of a checkpoint's tensors make each weight of a model, by transformers' own rules for loading."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class Conversion:
    """Stored tensors that transformers joins, splits or reorders as it loads them."""

    converter: WeightConverter
    first_target: str
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The tensors' names, by the converter's pattern that they match."""

    def targets(self) -> list[str]:
        """Return the names of the weights that it makes."""
        patterns = self.converter.target_patterns
        return [self.first_target.replace(patterns[0], pattern) for pattern in patterns]

    def operations(self) -> list[str]:
        return [type(operation).__name__ for operation in self.converter.operations]

    def fails_when_quantized(self) -> bool:
        """Tell whether transformers takes the tensors for packed ones in a model with integer weights.

        It then drops them if they are floats, and the model does not load.
        """
        return all(pattern.rstrip("$").endswith(".weight") for pattern in self.converter.source_patterns)

    def run(self, target: str, model: PreTrainedModel, read: Callable[[str], Tensor]) -> Tensor:
        converter = copy.deepcopy(self.converter)  # A converter keeps the tensors that it is given.
        for pattern, names in self.sources.items():
            for name in names:
                tensor: Future[Tensor] = Future()
                tensor.set_result(read(name))
                converter.add_tensor(self.first_target, name, pattern, tensor)
        converted = converter.convert(self.first_target, model=model, config=model.config)[target]
        return converted[0] if isinstance(converted, list) else converted


class Bindings:
    """A *weight's name* is the one in transformers' modules, and a *stored name* is the checkpoint's."""

    def __init__(self, model: PreTrainedModel, stored_names: Iterable[str]) -> None:
        self.model = model
        self.weights = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.direct: dict[str, str] = {}
        """The stored name of each weight that is stored as it is used."""
        self.converted: dict[str, Conversion] = {}
        self.unused: dict[str, str] = {}
        """The stored tensors that the model has no place for, each with the name that it would get."""
        for stored_name in sorted(stored_names, key=dot_natural_key):
            self._bind(stored_name)

    def target_of(self, stored_name: str) -> tuple[str, str | None]:
        """Return the weight that a tensor of this name goes to, and any converter's pattern for it."""
        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(
            stored_name, self._renamings, self._converters, prefix, self.weights
        )
        if name not in self.weights and stored_name in self.weights:
            return stored_name, None
        return name, pattern

    def loads_as_is(self, name: str) -> bool:
        """Tell whether a tensor that is stored under a weight's own name becomes that weight, unchanged."""
        return self.target_of(name) == (name, None)

    def renamed_for_saving(self, name: str) -> str:
        """Return what transformers itself calls a weight as it saves it, unless it also converts it."""
        renamings = [each.reverse_transform() for each in reversed(self._renamings)]
        renamed, _ = rename_source_key(name, renamings, [])
        return renamed if self.target_of(renamed) == (name, None) else name

    def _bind(self, stored_name: str) -> None:
        name, pattern = self.target_of(stored_name)
        if name not in self.weights or name in self.direct:
            self.unused[stored_name] = name
        elif pattern is None:
            self.direct[name] = stored_name
        else:
            if name not in self.converted:
                converter = next(each for each in self._converters if pattern in each.source_patterns)
                conversion = Conversion(converter, name, {each: [] for each in converter.source_patterns})
                self.converted |= dict.fromkeys(conversion.targets(), conversion)
            self.converted[name].sources[pattern].append(stored_name)

    def stored_names_of(self, name: str) -> list[str]:
        """Return the tensors that make a weight."""
        if name in self.converted:
            return [stored for names in self.converted[name].sources.values() for stored in names]
        return [self.direct[name]] if name in self.direct else []
