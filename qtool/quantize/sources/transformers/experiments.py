"""What calibration learns of a block by running it, on the probe's tokens and made-up weights, with a change.

- Where does a linear's output go? Add noise to it, and see where just that noise arrives.
- What can absorb a group's channel scales? Fold extreme ones into a candidate, and see if anything changes.
- Can a block be run from recordings alone? Try it, and compare the logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from qtool.errors import InputError
from qtool.models.linears import InputGroup, LinearInfo
from qtool.models.transformers.forward_pass import ForwardPass, ModuleCall
from qtool.models.transformers.model import TransformersModel
from qtool.models.transformers.nested import tensors_in
from qtool.models.transformers.probe import Probe
from qtool.models.transformers.replay import Recordings, Replay
from qtool.quantize.sources.transformers.passes import StreamReader

_CPU = torch.device("cpu")
_TOLERANCE = 2e-3
_LARGEST_EXPONENT = 8  # Scales as far from 1 as 2^8 push the activations against any clamp on their way.


def _is_close(expected: Tensor, found: Tensor) -> bool:
    if expected.shape != found.shape:
        return False
    if not expected.is_floating_point():
        return torch.equal(expected, found)
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


@lru_cache(maxsize=1)  # Planning, estimating and calibrating all ask, and each trial runs the model.
def needs_every_output(probe: Probe) -> bool:
    """Tell whether the model reads a block's output again after the next block, so that all must be kept."""
    for keeps_all in (False, True):
        if all(_replays(probe, index, keeps_all) for index in _trial_indices(len(probe.blocks))):
            return keeps_all
    raise InputError(
        "This model's blocks pass state to each other outside their arguments, so they cannot be calibrated "
        'one at a time. Use a method that needs no calibration, such as {"linear:int8": {}} or linear:hqq.'
    )


def _trial_indices(count: int) -> list[int]:
    """Every cut between two blocks would take a whole run, so only the first, some middle and the last do."""
    return sorted({1, count // 2, (3 * count) // 4, count - 1, count})


def _replays(probe: Probe, index: int, keeps_all: bool) -> bool:
    recordings = probe.before(index)
    if not keeps_all:
        recordings |= {block: recordings[block].without_output() for block in list(recordings)[:-1]}
    try:
        logits = probe.skeleton.run(probe.ids, Replay(probe.weights, recordings, device=_CPU))
    except (
        RuntimeError,
        LookupError,
        TypeError,
        AttributeError,
    ):  # Some state that the code needs is absent.
        return False
    return logits is not None and _is_close(probe.logits.nan_to_num(), logits.nan_to_num(nan=torch.inf))


class _Trace(Replay):
    """Runs one block, and notes each product and each norm's input. It adds noise to `noisy`'s output."""

    def __init__(self, probe: Probe, index: int, weights: ForwardPass, noisy: str = "") -> None:
        block = probe.blocks[index]
        recordings: Recordings = probe.before(index)
        super().__init__(weights, recordings, device=_CPU, record=[block], until=block)
        self.model = probe.skeleton.model
        self.noisy = noisy
        self.noise: Tensor | None = None
        self.products: dict[str, Tensor] = {}
        self.norm_inputs: dict[str, Tensor] = {}
        self.small_weights: dict[str, int] = {}
        """For each weight that was read whole, how many products had come before it."""
        probe.skeleton.run(probe.ids, self)
        self.results = tensors_in(recordings[block])

    def tensor(self, name: str) -> Tensor:
        self.small_weights.setdefault(name, len(self.products))
        return super().tensor(name)

    def linear(self, name: str, x: Tensor) -> Tensor:
        product = super().linear(name, x)
        self.products.setdefault(name, product.clone())
        return self._with_noise(name, product)

    def call(self, call: ModuleCall) -> Any:
        if "Norm" in type(self.model.get_submodule(call.path)).__name__ and call.tensors():
            self.norm_inputs.setdefault(call.path, call.tensors()[0].clone())
        return self._with_noise(call.path, super().call(call))

    def _with_noise(self, name: str, output: Any) -> Any:
        if name != self.noisy or self.noise is not None:
            return output
        # The noise is far larger than the stream, so that rounding the sum does not hide it.
        self.noise = 1000 * torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        return output + self.noise


class _Folded(ForwardPass):
    """The made-up weights, with channel scales moved from a group's producer into its linears."""

    def __init__(self, weights: ForwardPass, group: InputGroup) -> None:
        self.weights = weights
        self.group = group
        copies, run = group.sharing
        generator = torch.Generator().manual_seed(0)
        shape = (group.width // (copies * run), 1, run)
        scales = 2.0 ** torch.randint(-_LARGEST_EXPONENT, _LARGEST_EXPONENT + 1, shape, generator=generator)
        self.divisors = scales.flatten()
        self.scales = scales.expand(-1, copies, run).flatten()
        self.readers = {f"{module}.weight" for module in group.rows_by_module} | set(group.float_readers)

    def tensor(self, name: str) -> Tensor:
        values = self.weights.tensor(name)
        if name == f"{self.group.producer}.weight":
            return (values + self.group.offset) / self.divisors - self.group.offset
        return values / self.divisors if name == f"{self.group.producer}.bias" else values

    def linear(self, name: str, x: Tensor) -> Tensor:
        product = self.weights.linear(name, x * self.scales if name in self.readers else x)
        return product / self.divisors if name == f"{self.group.producer}.weight" else product

    def rows(self, name: str, ids: Tensor) -> Tensor:
        return self.weights.rows(name, ids)


class BlockExperiments:
    def __init__(self, model: TransformersModel, index: int) -> None:
        self.model = model
        self.probe = model.probe
        self.index = index
        self.plain = _Trace(self.probe, index, self.probe.weights)

    def stream_reader(self, entry: str) -> StreamReader | None:
        """Return where the output of a linear or of the experts is summed, if it gets there unchanged."""
        noisy = _Trace(self.probe, self.index, self.probe.weights, noisy=entry)
        assert noisy.noise is not None
        noise = noisy.noise.flatten()
        places = [
            (path, False, plain, noisy.norm_inputs[path])
            for path, plain in self.plain.norm_inputs.items()
            if path in noisy.norm_inputs
        ]
        places.append((self.probe.blocks[self.index], True, self.plain.results[0], noisy.results[0]))
        for path, is_output, plain, changed in places:
            if torch.equal(plain, changed):
                continue
            if plain.numel() != noise.numel() or plain.shape[-1] != noisy.noise.shape[-1]:
                return None
            change = (changed - plain).flatten()
            scale = float(change @ noise / (noise @ noise))
            if not _is_close(change, scale * noise):
                return None
            return StreamReader(path, is_output=is_output, scale=scale, width=plain.shape[-1])
        return None

    def with_producer(self, group: InputGroup, earlier: Sequence[LinearInfo]) -> InputGroup:
        """Return the group with the norm or the `earlier` linear that can absorb its scales, if any can."""
        if any(len(self.model.naming.owners[name]) > 1 for name in group.float_readers):
            return group
        if group.width in self._unseen_sizes:
            return group
        for candidate in self._candidates(group, earlier):
            folded = _Trace(self.probe, self.index, _Folded(self.probe.weights, candidate))
            names = self.plain.products.keys() - {f"{candidate.producer}.weight"}
            if folded.products.keys() != self.plain.products.keys():  # Other experts were chosen.
                continue
            expected = [*self.plain.results, *(self.plain.products[name] for name in names)]
            found = [*folded.results, *(folded.products[name] for name in names)]
            if all(map(_is_close, expected, found)):
                return candidate
        return group

    def reached(self, linear: LinearInfo) -> bool:
        """Tell whether the probe's tokens reach a linear. They miss most experts."""
        return f"{linear.name}.weight" in self.plain.products

    @cached_property
    def _unseen_sizes(self) -> set[int]:
        """The dimensions of the block's weights that a text does not reach, such as an MLP for pictures.

        One that has a group's width may read the same producer, or be another, and no experiment shows it.
        """
        naming = self.model.naming
        prefix = f"{self.probe.blocks[self.index]}."
        routed = tuple(f"{experts.path}." for experts in self.model.experts)
        return {
            size
            for path, source in naming.sources.items()
            if path.startswith(prefix) and not path.startswith(routed)
            for name in source.names
            if name not in self.probe.used and name not in naming.missing
            for size in naming.blanks[name].shape
        }

    def _candidates(self, group: InputGroup, earlier: Sequence[LinearInfo]) -> Iterator[InputGroup]:
        """Yield the group with each producer whose size fits, from the likeliest."""
        order = list(self.plain.products)
        first_product = min(
            order.index(f"{each.name}.weight") for each in group.linears if self.reached(each)
        )
        block_tensors = self.model.outline.blocks[self.index].tensors
        norms = [
            name
            for name, products_before in self.plain.small_weights.items()
            if products_before <= first_product
            and name.endswith(".weight")
            and block_tensors.get(name) == (group.width,)
            and len(self.model.naming.owners.get(name, ())) == 1
        ]
        for name in norms[-1:]:
            for offset in (0.0, 1.0):
                yield replace(
                    group, producer=name.removesuffix(".weight"), producer_is_norm=True, offset=offset
                )
        for linear in reversed(earlier):
            copies, remainder = divmod(group.width, linear.shape[0])
            head_size = self._head_size(linear)
            if remainder:
                continue
            if copies == 1:
                yield replace(group, producer=linear.name)
            elif head_size and linear.shape[0] % head_size == 0:
                yield replace(group, producer=linear.name, sharing=(copies, head_size))

    def _head_size(self, linear: LinearInfo) -> int | None:
        for path in self.model.naming.owners.get(f"{linear.name}.weight", ()):
            parent = self.probe.skeleton.model.get_submodule(path.rpartition(".")[0])
            return getattr(parent, "v_head_dim", None) or getattr(parent, "head_dim", None)
        return None
