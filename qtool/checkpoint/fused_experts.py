"""The linears of experts that a checkpoint fuses in one tensor, which is read one expert at a time."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from qtool.formats.stored import Stored


def split_fused(
    stored: Stored, names: Sequence[Sequence[str]], *, transposed: bool, interleaved: bool
) -> dict[str, Stored]:
    """Return a view of each weight or bias in `stored`. `names` lists those of each expert.

    With `transposed`, an expert is stored as [inputs, outputs]. With `interleaved`, its linears take turns
    in the outputs, and otherwise one follows the other.
    """
    outputs, *inputs = stored.shape[:0:-1] if transposed else stored.shape[1:]

    def view(expert: int, part: int) -> Stored:
        count = len(names[expert])

        def fetch(rows: slice) -> Tensor:
            whole = stored.read(rows=slice(expert, expert + 1))[0]
            if transposed:
                whole = whole.T
            own = whole[part::count] if interleaved else whole.chunk(count)[part]
            return own[rows]

        return replace(stored, shape=(outputs // count, *inputs), fetch=fetch)

    return {name: view(expert, part) for expert, parts in enumerate(names) for part, name in enumerate(parts)}
