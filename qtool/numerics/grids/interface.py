"""What a grid is: the values that a quantized weight may take, and how they are chosen and stored.

On every grid,

    weight = (level - zero) * scale - offset

- A *level* is one of the grid's few fixed numbers: an integer from 0 to 15, an E4M3 float, or an entry of a
  lookup table. Methods work on levels, which they hold in float32.
- A *code* is the unsigned integer that stands for a level in a file.
- A *group* is a run of neighbouring weights in a row. Each group has a *scale* and a *zero* point, and on
  some grids an *offset*.

Methods assume nothing else. Levels may be uneven, and a scale may be negative where the grid allows it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qtool.spec.scheme import Scheme

Cost = Callable[[Tensor], Tensor]
"""Maps rounding errors [rows, groups, group size], which it may overwrite, to costs [rows, groups]."""

# The search for a group's scale tries this many ranges, as shares of the range that spans the group.
# With fewer bits, clipping the largest weights gains more, so the narrowest range depends on the bits.
_SEARCH_STEPS = 15
_NARROWEST_BY_BITS = {2: 0.35, 3: 0.55, 4: 0.75, 5: 0.87, 6: 0.93, 8: 0.97}
_WIDEST = 1.08
_LONG_GROUP = 64  # A longer group has rarer extremes, so its search goes narrower.

_SMALLEST_FLOAT16 = 2.0**-24
_SMALLEST_SCALE = 2.0**-100


@dataclass(frozen=True)
class GridParams:
    """Each group's scale, zero point and offset, in float32, with exactly the values that will be stored.

    All the fields have one shape, which is [rows, groups, 1] unless a method has rearranged them. A grid
    that needs more for each group, such as the scale of its scale, adds fields in a subclass.
    """

    scales: Tensor
    zeros: Tensor
    offsets: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that hold a tensor, by name."""
        return {name: field for name, field in vars(self).items() if field is not None}

    def broadcast(self) -> Self:
        """Give every field the same shape, without copying."""
        shape = torch.broadcast_tensors(*self.tensors().values())[0].shape
        return self.map(lambda field: field.expand(shape))

    def values(self, levels: Tensor) -> Tensor:
        """Return the weights that these levels stand for. This overwrites `levels`."""
        values = levels.sub_(self.zeros).mul_(self.scales)
        return values if self.offsets is None else values.sub_(self.offsets)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply one function to every field."""
        return type(self)(**{name: change(field) for name, field in self.tensors().items()})

    @staticmethod
    def merge(parts: Sequence["GridParams"], join: Callable[[list[Tensor]], Tensor]) -> "GridParams":
        """Make one set of parameters from several, by applying `join` to each field's tensors."""
        first = parts[0]
        joined = {name: join([getattr(part, name) for part in parts]) for name in first.tensors()}
        return type(first)(**joined)


class StoredParams(NamedTuple):
    """A weight's parameters as they are stored. `QuantizedWeight` describes each of these fields."""

    scales: Tensor
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    super_scales: Tensor | None = None
    super_offsets: Tensor | None = None


class Grid(ABC):
    """The arithmetic of one kind of quantized number.

    A subclass must give the four abstract methods. The others suit a grid with no zero points and one
    positive float scale for each group.
    """

    searches_to_round = False
    """Whether plain rounding searches for its scales too, as this grid's usual makers do."""

    def __init__(self, scheme: Scheme, scale_dtype: torch.dtype) -> None:
        self.scheme = scheme
        self.scale_dtype = scale_dtype

    @abstractmethod
    def span(self, groups: Tensor, shrink: float | Tensor = 1.0) -> GridParams:
        """Choose scales and zeros, so that the grid covers each group's own range times `shrink`.

        A `shrink` below 1 clips the group's extremes, and one above 1 widens the range.
        `groups` is float32 [rows, groups, size]. Only each group's least and greatest weight may matter.
        `candidates` gives it several shrinks at once, in a tensor with one more dimension than `groups`.
        """

    @abstractmethod
    def round(self, positions: Tensor) -> Tensor:
        """Return the level that is nearest to each number. It may overwrite `positions`."""

    @abstractmethod
    def codes(self, levels: Tensor) -> Tensor:
        """Return the uint8 code of each level."""

    @abstractmethod
    def levels(self, codes: Tensor) -> Tensor:
        """Return the level of each code, in a new float32 tensor."""

    def prepare(self, weight: Tensor) -> "Grid":
        """Return this grid with the values that a whole weight shares, such as a global scale.

        Call it before the rows are divided into chunks. Only the least and the greatest weight matter.
        """
        return self

    def groups(self, matrix: Tensor) -> Tensor:
        """View [rows, columns] as [rows, groups, group size]."""
        return matrix.unflatten(1, (-1, self.scheme.group(matrix.shape[1])))

    def nearest(self, values: Tensor, params: GridParams) -> Tensor:
        """Return the level that comes nearest to each weight, in a new tensor."""
        if params.offsets is None:
            return self.round(values / params.scales)
        return self.round((values + params.offsets).div_(params.scales))

    def nearest_centred(self, values: Tensor, params: GridParams) -> Tensor:
        """Return `nearest` minus the zero points. A grid that has them must override this."""
        return self.nearest(values, params)

    def rounding_error(self, values: Tensor, params: GridParams) -> Tensor:
        """Return each weight's nearest value on the grid, minus the weight."""
        return params.values(self.nearest(values, params)).sub_(values)

    def shrinks(self) -> list[float]:
        """Return the ranges that the search tries, as shares of the range that spans a group."""
        nearest_bits = min(_NARROWEST_BY_BITS, key=lambda bits: abs(bits - self.scheme.bits))
        narrowest = _NARROWEST_BY_BITS[nearest_bits]
        if self.scheme.groupsize is None or self.scheme.groupsize > _LONG_GROUP:
            narrowest = narrowest**2
        return torch.linspace(narrowest, _WIDEST, _SEARCH_STEPS).tolist()

    def candidates(self, extremes: Tensor, spanning: GridParams) -> GridParams:
        """Return the storable parameters [candidates, ..., 1] among which a search chooses.

        `extremes` [..., 2] holds each group's least and greatest weight. `spanning` [..., 1] is what `span`
        gave for them, or for weights near them. What its groups share, such as a super-scale, must stay.
        """
        return self.span(extremes, leading(self.shrinks(), extremes)).broadcast()

    def fit(self, groups: Tensor, cost: Cost) -> GridParams:
        """Return the candidate under which each group's rounding error costs least."""
        candidates = self.candidates(extremes_of(groups), self.span(groups))
        costs = [
            cost(self.rounding_error(groups, candidates.map(itemgetter(index))))
            for index in range(len(candidates.scales))
        ]
        best = torch.stack(costs).min(0, keepdim=True).indices.unsqueeze(-1)
        return candidates.map(lambda field: field.gather(0, best)[0])

    def snap(self, wanted: Tensor, params: GridParams) -> Tensor:
        """Return the storable scales nearest to `wanted`.

        Where one is not finite or has another sign than that of `params`, that of `params` stays.
        """
        scales = wanted.to(self.scale_dtype).float()
        keeps_sign = scales.sign() == params.scales.sign()
        return scales.where(keeps_sign & scales.isfinite(), params.scales)

    def snap_offsets(self, wanted: Tensor, params: GridParams) -> Tensor:
        """Return the storable offsets nearest to `wanted`."""
        return wanted.to(self.scale_dtype).float()

    def positive_scales(self, wanted: Tensor) -> Tensor:
        """Round scales to their stored dtype, and keep them above zero, since weights are divided by them."""
        smallest = _SMALLEST_FLOAT16 if self.scale_dtype == torch.float16 else _SMALLEST_SCALE
        return wanted.clamp(min=smallest).to(self.scale_dtype).float()

    def store(self, params: GridParams) -> StoredParams:
        """Return parameters [rows, groups, 1] as a `QuantizedWeight` holds them."""
        offsets = None if params.offsets is None else params.offsets.squeeze(-1).to(self.scale_dtype)
        return StoredParams(params.scales.squeeze(-1).to(self.scale_dtype), offsets=offsets)

    def expand(self, stored: StoredParams) -> GridParams:
        """Undo `store`."""
        scales = stored.scales.float().unsqueeze(-1)
        offsets = None if stored.offsets is None else stored.offsets.float().unsqueeze(-1)
        return GridParams(scales, constant_like(scales, 0), offsets)

    def divide_rows(self, stored: StoredParams, divisors: Tensor) -> StoredParams:
        """Return the stored parameters under which each row's weights are divided by its positive divisor."""
        offsets = stored.offsets
        if offsets is not None:
            offsets = (offsets.float() / divisors[:, None]).to(offsets.dtype)
        return stored._replace(scales=divided_scales(stored.scales, divisors), offsets=offsets)

    def has_invalid_codes(self, codes: Tensor) -> bool:
        """Return whether any code stands for no finite level, as in a damaged file."""
        return False


def constant_like(scales: Tensor, value: float) -> Tensor:
    """Return a tensor of the shape of `scales` that takes no memory."""
    return scales.new_full((), value).expand_as(scales)


def divided_scales(scales: Tensor, divisors: Tensor) -> Tensor:
    """Divide each row of float scales. Each keeps its dtype and its sign, and none becomes zero."""
    divided = (scales.float() / divisors[:, None]).to(scales.dtype)
    smallest = _SMALLEST_FLOAT16 if scales.dtype == torch.float16 else torch.finfo(scales.dtype).tiny
    return divided.abs().clamp(min=smallest).copysign(scales).where(scales != 0, scales)


def leading(numbers: Sequence[float], extremes: Tensor) -> Tensor:
    """Return one number for each candidate, along a new dimension before those of `extremes`."""
    return extremes.new_tensor(numbers).view(-1, *[1] * extremes.dim())


def extremes_of(groups: Tensor) -> Tensor:
    """Return each group's least and greatest weight, as [..., 2]."""
    return torch.cat([groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)], -1)


def range_with_zero(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two ends [..., 1] of the shortest range that holds both a group and zero."""
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
