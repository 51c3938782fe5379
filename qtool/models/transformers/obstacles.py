"""Why a model that transformers' modules can run may still not be quantized."""

import math
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from qtool.errors import InputError
from qtool.models.outline import Outline
from qtool.models.surplus import NOT_FOR_TEXT
from qtool.models.transformers import roles

# Tables are left float in every model, and so is what a text does not reach.
_NOT_COUNTED = (roles.TABLE, NOT_FOR_TEXT, roles.NOT_LOADED)


def check_most_can_be_quantized(outline: Outline, blanks: Mapping[str, Tensor]) -> None:
    """Refuse a model that would stay mostly float, and name the role that keeps most of it so."""
    sizes = {}
    sizes_by_role: Counter[str] = Counter()
    for name, blank in blanks.items():
        module = name.removesuffix(".weight")
        role = outline.left_float.get(module)
        if role and role not in _NOT_COUNTED:
            sizes[module] = blank.numel()
            sizes_by_role[role] += blank.numel()
    quantizable = sum(math.prod(linear.shape) for group in outline.groups for linear in group.linears)
    if quantizable >= sizes_by_role.total():
        return
    [(cause, _)] = sizes_by_role.most_common(1)
    example = max((module for module in sizes if outline.left_float[module] == cause), key=sizes.__getitem__)
    share = 1 - quantizable / (quantizable + sizes_by_role.total())
    raise InputError(
        f"{share:.0%} of this {outline.family} model's matrices would stay float, so it is not quantized. "
        f"For example, {example} is a {cause}. Use a model of another architecture."
    )
