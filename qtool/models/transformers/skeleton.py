"""A transformers model whose weights are all stand-ins, so that a `ForwardPass` decides what they are."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qtool.models.transformers.building import quiet
from qtool.models.transformers.forward_pass import ForwardPass, ModuleCall, Stop
from qtool.models.transformers.lazy import Joined, LazyWeight, Stacked


class Skeleton:
    def __init__(
        self, model: PreTrainedModel, sources: Mapping[str, Joined | Stacked], device: torch.device
    ) -> None:
        """`model`'s weights are on the meta device, and `sources` says what stands for each of them."""
        self.model = model
        self.device = device
        self._current: ForwardPass | None = None
        self._compute_buffers(sources)
        dtype = model.dtype
        for name, weight in model.state_dict().items():
            if name in sources:
                lazy = LazyWeight.of(
                    sources[name],
                    weight.shape,
                    dtype=dtype if weight.is_floating_point() else weight.dtype,
                    device=device,
                    current_pass=self._current_pass,
                )
                self._set(name, lazy)
        self._copy_plain_functions()
        for path, module in model.named_modules():
            if path:
                module.forward = self._intercepted(path, module.forward)

    @contextmanager
    def using(self, forward_pass: ForwardPass, *, with_gradients: bool = False) -> Iterator[None]:
        """Have calls of the model or of its modules go through this pass, until it stops them."""
        outer = self._current
        self._current = forward_pass
        try:
            with torch.inference_mode(not with_gradients), quiet(), suppress(Stop):
                yield
        finally:
            self._current = outer

    def run(self, ids: Tensor, forward_pass: ForwardPass, *, with_gradients: bool = False) -> Tensor | None:
        """Return the logits of [sequences, tokens] ids, or None if the pass stopped before them."""
        with self.using(forward_pass, with_gradients=with_gradients):
            return self.model(input_ids=ids.to(self.device), use_cache=False).logits
        return None

    def _compute_buffers(self, sources: Mapping[str, Joined | Stacked]) -> None:
        """Fill the buffers that no checkpoint holds, such as rotary frequencies, as transformers does."""
        buffers = self.model.named_buffers(remove_duplicate=False)
        unstored = {name: buffer for name, buffer in buffers if name not in sources}
        computed = [name for name, buffer in unstored.items() if buffer.is_meta]
        for name, buffer in unstored.items():
            values = torch.zeros_like(buffer, device=self.device) if buffer.is_meta else buffer
            self._set(name, values.to(self.device))
        # transformers initializes each module that is not marked. Any module around a buffer may fill it.
        for path, module in self.model.named_modules():
            is_around_one = not path or any(name.startswith(f"{path}.") for name in computed)
            vars(module)["_is_hf_initialized"] = not is_around_one
        with quiet():
            self.model.initialize_weights()

    def _copy_plain_functions(self) -> None:
        """Give the model its own copy of each activation. transformers shares some among all models."""
        for path, module in list(self.model.named_modules(remove_duplicate=False)):
            if not [*module.children(), *module.parameters(), *module.buffers()]:
                self.model.set_submodule(path, copy.copy(module))

    def _set(self, name: str, tensor: Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        setattr(self.model.get_submodule(path), leaf, tensor)

    def _current_pass(self) -> ForwardPass:
        assert self._current, "A skeleton has weights only while it is in use."
        return self._current

    def _intercepted(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)  # Some models choose a module's arguments by its signature.
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return self._current_pass().call(ModuleCall(path, forward, args, kwargs))

        return intercepted
