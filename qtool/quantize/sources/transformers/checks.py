"""What would keep a `TransformersModel` from being calibrated, found while the job is planned."""

import logging
from collections import Counter

from qtool.errors import InputError, option
from qtool.models.config import HEAD
from qtool.models.pretrained import Pretrained
from qtool.models.transformers.model import TransformersModel
from qtool.quantize.plan import Plan
from qtool.quantize.sources.transformers.experiments import needs_every_output

log = logging.getLogger(__name__)


def check_can_calibrate(model: Pretrained, plan: Plan) -> None:
    assert isinstance(model, TransformersModel)
    probe = model.probe
    if probe.expert_lists:
        raise InputError(
            f"This model's code runs each expert in {probe.expert_lists[0]} as a module of its own, which "
            "calibration cannot follow. Use a method that needs no calibration, such as linear:int8 or "
            "linear:hqq. If transformers has this architecture, "
            f"leave out {option('trust_remote_code', True)} instead."
        )
    needs_every_output(probe)  # This refuses blocks that cannot be run one at a time.
    products = Counter(use.name.removesuffix(".weight") for use in probe.uses)
    repeated = [
        module for module, recipe in plan.recipes.items() if recipe.calibrated and products[module] > 1
    ]
    if repeated:
        log.warning(
            "This model runs %d linears several times, such as %s. Each is calibrated on its first run.",
            len(repeated),
            repeated[0],
        )
    head = plan.recipes.get(HEAD)
    if head and head.calibrated and not products[HEAD]:
        raise InputError(
            "This model's code changes its head before use, so the head cannot be calibrated. "
            "Quantize it with the 'head' key, which only rounds."
        )
