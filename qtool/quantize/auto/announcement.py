"""What the user is told of linear:auto's choice."""

import json
import logging
import math
from collections import Counter
from collections.abc import Mapping

from qtool.errors import option
from qtool.models.config import EMBEDDING, HEAD
from qtool.models.outline import Outline
from qtool.quantize.auto.chosen_spec import chosen_spec
from qtool.quantize.auto.knapsack import Choice
from qtool.spec import QuantSpec
from qtool.spec.constraints import in_block
from qtool.spec.keys import AUTO

log = logging.getLogger(__name__)


def announce_choice(spec: QuantSpec, chosen: Choice, outline: Outline, left_float: Mapping[str, str]) -> None:
    """Over all grids the chosen spec is long, so only each scheme's share of the weights is shown."""
    assert spec.auto
    if spec.auto.grids == "int":
        printed = json.dumps(chosen_spec(spec, chosen, outline, left_float).data(brief=True))
        log.info("%s chose this spec, which %s takes as it is:\n%s", AUTO, option("quant"), printed)
        return
    schemes = {module: scheme for unit, scheme in chosen.items() for module in unit}
    weights: Counter[str] = Counter()
    for module in filter(in_block, schemes):
        weights[str(schemes[module])] += math.prod(outline.matrix_shapes[module])
    shares = [f"{count / weights.total():.1%} {scheme}" for scheme, count in weights.most_common()]
    parts = [f"the blocks are {', '.join(shares)}"]
    for title, module in (("embedding", EMBEDDING), ("head", HEAD)):
        if module in schemes:
            parts.append(f"the {title} is {schemes[module]}")
    log.info("By measured sensitivity, %s. The manifest's spec repeats this choice.", "; ".join(parts))
